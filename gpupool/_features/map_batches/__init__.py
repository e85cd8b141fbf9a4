"""`map_batches`: items to rows in CPU workers, rows to batches, and batches through one function on each GPU.

CPU workers belong to a GPU worker, which is the caller of an ordinary pool of them. So rows stay on their machine, and
what crashes or hangs there is handled as in any pool. The real caller decides all else. It cuts the items into
*pieces*, and keeps a *lane* to each GPU worker:

    caller                          GPU worker                        its CPU workers

    FEED a piece  ----------------> passes it on, unopened ---------> PREPARE: preprocess, sort, stack
                  <--- Prepared --- keeps the batches     <---------
    RUN a batch   ----------------> uploads it, and calls `fn`
                  <--- its output   or passes that on     ---------> POSTPROCESS
                  <--- Finished ---                       <---------

Whatever fails for several items at once is done again from the start in smaller pieces, until one item fails alone.

    the reader's thread     iterator, items, pieces, window
    the supervisor's        coordinator, lane, retries
    a GPU worker            worker, uploads, cpu_pool
    a CPU worker            cpu_stages, rows
    between them            stages, messages, outputs
"""

# The actions of a lane's tasks. Each comes with the lane's id.
OPEN, FEED, WARM_UP, RUN, COLLECT, CLOSE = (
    f"lane: {name}" for name in ["open", "feed", "warm up", "run", "collect", "close"]
)
# Where there is no work for CPU workers, this takes the place of FEED.
PREPARE_HERE = "lane: prepare"
# The actions of CPU workers' tasks.
PREPARE, POSTPROCESS = "prepare", "postprocess"
