"""A GPU that exists only in a worker's eyes, and does its work as late and as far out of order as CUDA allows.

gpupool's own code for NVIDIA's driver runs on it unchanged, in the workers of a real pool. To the caller they are
workers on the CPU, so a real GPU is hidden from them.

| File | Is |
|---|---|
| `pools` | The caller's side: making such a pool, and failing the test if its GPU saw a race |
| `kernels` | For tasks: launching a fault or a hang, and changing streams |
| `worker` | Putting the rest in place, as a worker opens its device |
| `queues` | Streams, the order of their work, and races |
| `memory` | The caching allocator, and pinned memory |
| `driver` | `libcuda`'s functions |
| `tensors`, `torch_cuda` | Tensors on "cuda", whose operations are queued; and `torch.cuda`'s streams and events |

It has one GPU and no graphs. It needs the GIL, and only a worker's main thread sees tensors as being on it. An
operation that mixes them with the host's is not refused. A stack taken during a wait has the fake's frames on top.
"""
