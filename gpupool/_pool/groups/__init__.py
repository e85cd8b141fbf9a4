"""`options(ranks=n)` in the caller: one task that runs in n new processes, as under `torchrun`.

    GroupTask --each try--> Job --> a Member for each rank --> the Job --> the group's own receiver

`gpupool._scheduler.groups` decides when and where, `driver` carries that out, and `gpupool._distributed.torchrun` says
what each process is told. To a worker, a member is an ordinary task.
"""
