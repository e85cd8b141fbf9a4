"""A part: a snapshot that many tasks use, and that each worker is sent once."""

from gpupool._code.caller import reloads
from gpupool._code.caller.pickler import PickledCall
from gpupool._ids import new_id
from gpupool._launch.backend import Backend
from gpupool._os.memory import same_bytes
from gpupool._protocol.messages import Binding, Define, GlobalName, is_handle
from gpupool._serialize.layout import lay_out


def _generations(draft: PickledCall) -> dict[str, int]:
    """What a pickle names in a module is another object once that module has been reloaded."""
    return {name: number for name, number in reloads.watch.generations.items() if name in draft.named_modules}


class Definition:
    """Workers are told to forget it when the last reference to it goes."""

    def __init__(
        self,
        draft: PickledCall,
        backend: Backend,
        names: tuple[Binding, ...] = (),
        alone: GlobalName | None = None,
        token: str | None = None,
        is_function: bool = False,
        is_shared_by_tasks: bool = False,
    ) -> None:
        self.id = new_id()
        if alone is not None:
            names = ((alone, self.id, False, True),)
        self.packed = backend.pack(draft)
        self.message = Define(self.id, self.packed.payload, names, token, is_function, is_shared_by_tasks)
        self._generations = _generations(draft)

    def holds(self, draft: PickledCall, backend: Backend) -> bool:
        """Whether `draft` would give this same snapshot, byte for byte. Version counters miss too many writes."""
        data, specs, buffers = self.packed.payload
        if draft.data != data or _generations(draft) != self._generations:
            return False
        new_specs, spans = lay_out(draft.leaves, draft.moving, backend.sends)
        if new_specs != specs or [(span.nbytes, span.on_device) for span in spans] != [b[1:] for b in buffers]:
            return False
        blocks = iter(self.packed.blocks)
        for span, (place, nbytes, _) in zip(spans, buffers, strict=True):
            if span.handle is not None or is_handle(place):
                same = span.handle == place
            elif isinstance(place, bytes):
                same = span.read() == place
            else:
                data_now = span.on_host()
                same = same_bytes(data_now.ctypes.data, next(blocks).address, nbytes)
            if not same:
                return False
        return True
