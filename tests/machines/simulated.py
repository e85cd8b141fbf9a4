"""A large machine that exists only in the caller's eyes: NVIDIA's driver, the kernel's files, and the allowed cores.

Its pools are real, but their workers compute on the CPU.
"""

import contextlib
import ctypes
import dataclasses
import io
import os
import subprocess
import threading
import types
import uuid
from unittest import mock

import torch

from gpupool._launch import backend, discovery, identity
from gpupool._os import affinity

CUDA = "CUDA_VISIBLE_DEVICES"
NO_DEVICE = 100


@dataclasses.dataclass(eq=False)
class Card:
    """A GPU, or with a `parent`, a MIG instance of one."""

    bus_id: str
    parent: "Card | None" = None
    # New in each test, since reservations are the real machine's.
    uuid: "uuid.UUID" = dataclasses.field(default_factory=uuid.uuid4)

    # As NVML has them: the bytes of each process that it shows, by id, and those of all the rest.
    computing: dict = dataclasses.field(default_factory=dict)
    drawing: dict = dataclasses.field(default_factory=dict)
    hidden: int = 4 << 20
    # An error of NVML's that asking about it gives.
    error: int = 0

    @property
    def name(self):
        return f"{'MIG' if self.parent else 'GPU'}-{self.uuid}"


class Driver:
    """The calls of `libcuda` that list GPUs, for a process that sees `cards`."""

    def __init__(self, cards):
        self._cards = cards

    def cuInit(self, flags):
        return 0 if self._cards else NO_DEVICE

    def cuDriverGetVersion(self, version):
        version._obj.value = 12080
        return 0

    def cuDeviceGetCount(self, count):
        count._obj.value = len(self._cards)
        return 0

    def cuDeviceGetUuid(self, target, index):
        target.raw = (self._cards[index].parent or self._cards[index]).uuid.bytes
        return 0

    def cuDeviceGetUuid_v2(self, target, index):
        target.raw = self._cards[index].uuid.bytes
        return 0

    def cuDeviceGetPCIBusId(self, target, size, index):
        target.value = self._cards[index].bus_id.upper().encode()
        return 0


class Machine:
    """`nodes` has the NUMA node of each GPU, in CUDA's order. `sockets` has the socket of each node."""

    def __init__(self, patch, folder, nodes=(0, 0, 0, 0, 1, 1, 1, 1), sockets=(0, 1), cores_per_node=32):
        self.cards = [Card(f"0000:{0x1A + 16 * index:02x}:00.0") for index in range(len(nodes))]
        self.instances = []
        self.allowed = set(range(len(sockets) * cores_per_node))
        self._lock = threading.Lock()
        files = {"devices/system/node/online": f"0-{len(sockets) - 1}"}
        for card, node in zip(self.cards, nodes, strict=True):
            files[f"bus/pci/devices/{card.bus_id}/numa_node"] = node
        for node, socket in enumerate(sockets):
            distances = [10 if other == node else 12 if its == socket else 32 for other, its in enumerate(sockets)]
            files[f"devices/system/node/node{node}/distance"] = " ".join(map(str, distances))
            files[f"devices/system/node/node{node}/cpulist"] = (
                f"{node * cores_per_node},{node * cores_per_node + 1}-{(node + 1) * cores_per_node - 1}"
                if cores_per_node > 1
                else node
            )
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(f"{text}\n")
        self.folder = folder

        patch.delenv(CUDA, raising=False)
        patch.setattr(torch.version, "cuda", "12.8")
        patch.setattr(torch.version, "hip", None)
        patch.setattr(torch.cuda, "is_initialized", lambda: False)
        patch.setattr(affinity, "_SYS", folder)
        patch.setattr(os, "sched_getaffinity", lambda pid: set(self.allowed), raising=False)
        patch.setattr(backend.machine, "cores", lambda: len(self.allowed))
        patch.setattr(discovery, "_identities", {})
        patch.setattr(discovery, "_count_through_torch", lambda launcher: (0, ""))
        children = types.SimpleNamespace(run=self._run_probe, SubprocessError=subprocess.SubprocessError)
        patch.setattr(discovery, "subprocess", children)
        setup = backend.Setup
        patch.setattr(backend, "Setup", lambda *fields, **more: setup(*fields, **more)._replace(gpu_index=None))

    def answer_for(self, nvml, patch):
        """Have the real `pynvml` module describe this machine."""

        def handle(name):
            (card,) = [card for card in self.cards + self.instances if card.name == name.decode()]
            if card.error:
                raise nvml.NVMLError(card.error)
            return card

        def listed(processes):
            return [types.SimpleNamespace(pid=pid, usedGpuMemory=nbytes) for pid, nbytes in processes.items()]

        def memory(card, version=None):
            reserved = 0 if version == nvml.nvmlMemory_v2 else 500 << 20
            shown = sum(filter(None, (card.computing | card.drawing).values()))
            return types.SimpleNamespace(total=80 << 30, used=reserved + card.hidden + shown)

        patch.setattr(nvml, "nvmlInit", lambda: None)
        patch.setattr(nvml, "nvmlShutdown", lambda: None)
        patch.setattr(nvml, "nvmlDeviceGetHandleByUUID", handle)
        patch.setattr(nvml, "nvmlDeviceGetComputeRunningProcesses", lambda card: listed(card.computing))
        patch.setattr(nvml, "nvmlDeviceGetGraphicsRunningProcesses", lambda card: listed(card.drawing))
        patch.setattr(nvml, "nvmlDeviceGetMemoryInfo", memory)

    def split(self, index, count):
        """Make MIG instances of a card, and return them."""
        card = self.cards[index]
        self.instances += [Card(card.bus_id, card) for _ in range(count)]
        return self.instances[-count:]

    def seen_under(self, visible):
        """CUDA stops at the first entry that is no GPU, and shows only one MIG instance."""
        if visible is None:
            return self.instances[:1] or self.cards
        known = {card.name: card for card in self.cards + self.instances}
        known |= {str(index): card for index, card in enumerate(self.cards)}
        seen = []
        for entry in visible.split(","):
            if entry.strip() not in known:
                break
            seen.append(known[entry.strip()])
        return [card for card in seen if card.parent][:1] or seen

    def _run_probe(self, command, env, **options):
        driver = Driver(self.seen_under(env.get(CUDA)))
        with (
            self._lock,
            mock.patch.object(ctypes, "CDLL", lambda name: driver),
            contextlib.redirect_stdout(io.StringIO()) as printed,
        ):
            identity.main(*command[command.index(identity.__file__) + 1 :])
        return types.SimpleNamespace(stdout=printed.getvalue().encode())
