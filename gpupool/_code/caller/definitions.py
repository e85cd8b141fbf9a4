"""A part: a snapshot that many tasks use, and that each worker is sent once."""

from gpupool._code.caller import reloads
from gpupool._code.caller.pickler import PickledCall
from gpupool._ids import new_id
from gpupool._os.memory import same_bytes
from gpupool._protocol.code import Binding, GlobalName
from gpupool._protocol.messages import Define
from gpupool._protocol.payloads import InBlock, Inline
from gpupool._serialize.encode import Packer
from gpupool._serialize.layout import lay_out


def _generations(draft: PickledCall) -> dict[str, int]:
    """What a pickle names in a module is another object once that module has been reloaded."""
    return {name: number for name, number in reloads.watch.generations.items() if name in draft.named_modules}


class Definition:
    """Workers are told to forget it when the last reference to it goes."""

    def __init__(
        self,
        draft: PickledCall,
        packer: Packer,
        names: tuple[Binding, ...] = (),
        alone: GlobalName | None = None,
        token: str | None = None,
        is_function: bool = False,
        is_shared_by_tasks: bool = False,
    ) -> None:
        self.id = new_id()
        if alone is not None:
            names = (Binding(alone, self.id, False, True),)
        self.outgoing = packer.pack(draft)
        self.message = Define(self.id, self.outgoing.payload, names, token, is_function, is_shared_by_tasks)
        self._generations = _generations(draft)

    def holds(self, draft: PickledCall, packer: Packer) -> bool:
        """Whether `draft` would give this same snapshot, byte for byte. Version counters miss too many writes."""
        payload = self.outgoing.payload
        if draft.data != payload.data or _generations(draft) != self._generations:
            return False
        specs, spans = lay_out(draft.leaves, draft.moving, packer.by_reference)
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
