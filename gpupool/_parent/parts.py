"""A part: a snapshot that many tasks use, and that each worker is sent once."""

from gpupool._common import codec
from gpupool._common.arena import Arena
from gpupool._common.layout import lay_out
from gpupool._common.memory import new_id, same_bytes
from gpupool._common.messages import Define, Global, Name
from gpupool._parent import modules
from gpupool._parent.drafts import CallDraft


def _generations(draft: CallDraft) -> dict[str, int]:
    """What a pickle names in a module is another object once that module has been reloaded."""
    return {name: number for name, number in modules.watch.generations.items() if name in draft.named_modules}


class Part:
    """Workers are told to forget it when the last reference to it goes."""

    def __init__(
        self,
        draft: CallDraft,
        arena: Arena,
        names: tuple[Global, ...] = (),
        alone: Name | None = None,
        token: str | None = None,
        is_function: bool = False,
        is_shared_by_tasks: bool = False,
    ) -> None:
        self.id = new_id()
        if alone is not None:
            names = ((alone, self.id, False, True),)
        self.packed = codec.pack(draft, arena)
        self.message = Define(self.id, self.packed.payload, names, token, is_function, is_shared_by_tasks)
        self._generations = _generations(draft)

    def holds(self, draft: CallDraft, arena: Arena) -> bool:
        """Whether `draft` would give this same snapshot, byte for byte. Version counters miss too many writes."""
        data, specs, buffers = self.packed.payload
        if draft.data != data or _generations(draft) != self._generations:
            return False
        new_specs, spans = lay_out(draft.leaves, draft.moving)
        if new_specs != specs or [(span.nbytes, span.on_device) for span in spans] != [b[1:] for b in buffers]:
            return False
        blocks = iter(self.packed.blocks)
        for span, (place, nbytes, _) in zip(spans, buffers, strict=True):
            if span.handle is not None or (not isinstance(place, bytes) and len(place) == 3):
                same = span.handle == place
            elif isinstance(place, bytes):
                same = span.read() == place
            elif span.on_gpu or span.scattered is not None:
                scratch = arena.allocate(nbytes)
                span.write_to(scratch.address, scratch)
                same = same_bytes(scratch.address, next(blocks).address, nbytes)
            else:
                same = same_bytes(span.address, next(blocks).address, nbytes)
            if not same:
                return False
        return True
