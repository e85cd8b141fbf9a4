"""How functions, classes, globals and settings reach a worker, and how to tell that one has changed.

A function or class travels in one of two ways, and `caller/importable.py` decides which.

**By name**, if a worker can import it. Its globals are then those of the worker's own import. The two imports are kept
in step by `caller/reloads.py` and `worker/reloads.py`, and the two `module_drift.py` warn where they differ anyway.

**By value**, if it comes from a script or a cell, or is a lambda or nested. Its code is in the call's pickle, but the
globals that it uses are not, nor are classes that travel by value. They may be large and seldom change, so each is a
*definition*: a serialized copy that a worker is sent once, and that tasks refer to by its id. A map's function is a
definition too.

    in the caller, at each call                        in a worker, before each task

    encoder.py        starts here, and makes a Call
    pickler.py        pickles the call, and lists
                      the globals and classes it uses
    globals_cache.py  finds a definition for each:
                      the last one, if nothing changed
    kept.py           holds those of live globals
    namespaces.py     names the dicts that hold them
    definitions.py    one definition  ---- Define ---> definitions.py   keeps it, and unpickles it on first use
                                           (once)      variables.py     assigns a global, if its version is new
    mentions.py       adds those named only in text    main_module.py   hides what other calls brought
    task_context.py   path, folder, modes -- Run ----> task_context.py  puts them in place

A global's *version* is the id of its own definition, so it changes when the caller rebinds the global or changes its
content. A worker leaves a global alone until then, which is why what tasks store in one lasts. Values that share an
object, such as a model and its optimizer, are pickled together, so that they still share it in the worker.

The types in those messages are in `_protocol/code.py`, and what rebuilds a function or class is in
`_serialize/by_value.py`. `caller/module_containers.py` keeps a module's dict one object with the model that holds it,
and `worker/generators.py` notices tasks that draw from a captured random generator.

The files beside this one serve both sides: `introspect.py` finds the globals that code uses, `bytecode.py` what it does
with them, and `reachable.py` the code in a value.
`fingerprint.py` digests code and values, `settings/` has libraries' global settings, and `per_worker.py` keeps what
a worker has loaded until the loader's digest changes.
"""
