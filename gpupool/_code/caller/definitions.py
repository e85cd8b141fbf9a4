"""A definition: a serialized copy of something that many tasks use, which each worker is sent once."""

from gpupool._code.caller import reloads
from gpupool._code.caller.pickler import PickledCall
from gpupool._ids import new_id
from gpupool._os.memory import same_bytes
from gpupool._protocol.code import Binding, GlobalName
from gpupool._protocol.messages import Define
from gpupool._protocol.payloads import InBlock, Inline
from gpupool._serialize.encode import Packer
from gpupool._serialize.layout import lay_out


def _generations(pickled: PickledCall) -> dict[str, int]:
    """What a pickle names in a module is another object once that module has been reloaded."""
    return {name: number for name, number in reloads.watch.generations.items() if name in pickled.named_modules}


class Definition:
    """One global, a group of globals, a class, or a task's function, as it was when this was made.

    It owns the memory that its tensors were copied to. Workers are told to forget it when the last reference goes.
    """

    def __init__(
        self,
        pickled: PickledCall,
        packer: Packer,
        bindings: tuple[Binding, ...] = (),
        *,
        of_global: GlobalName | None = None,
        class_token: str | None = None,
        is_function: bool = False,
        is_shared_by_tasks: bool = False,
        keepalive_of: GlobalName | None = None,
    ) -> None:
        """With `of_global`, it is that global's own definition, and its id is the version. `Define` has the rest."""
        self.id = new_id()
        if of_global is not None:
            bindings = (Binding(of_global, version=self.id, must_overwrite=False, outlasts_call=True),)
        self.outgoing = packer.pack(pickled)
        self.message = Define(
            self.id, self.outgoing.payload, bindings, class_token, is_function, is_shared_by_tasks, keepalive_of
        )
        self._generations = _generations(pickled)

    def matches(self, pickled: PickledCall, packer: Packer) -> bool:
        """Whether `pickled` would give this same copy, byte for byte. Torch's version counters miss too many writes."""
        payload = self.outgoing.payload
        if pickled.data != payload.data or _generations(pickled) != self._generations:
            return False
        specs, spans = lay_out(pickled.leaves, pickled.moving, packer.by_reference)
        if specs != payload.specs or len(spans) != len(payload.buffers):
            return False
        blocks = iter(self.outgoing.blocks)
        for span, buffer in zip(spans, payload.buffers, strict=True):
            if span.nbytes != buffer.nbytes or span.on_device != buffer.on_device:
                return False
            if span.reference is None and type(buffer) is Inline:
                same = span.read() == buffer.data
            elif span.reference is None and type(buffer) is InBlock:
                data_now = span.on_host()
                same = same_bytes(data_now.ctypes.data, next(blocks).address, buffer.nbytes)
            else:
                same = span.reference == buffer
            if not same:
                return False
        return True
