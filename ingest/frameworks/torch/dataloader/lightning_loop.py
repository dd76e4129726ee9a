"""Tells a new loader where Lightning's training stands.

Lightning saves a loader's state in every checkpoint, but loads it only from one that was saved in
mid-epoch. From its default checkpoint, the loader would give the order of epoch 0 again. It has no
hook for that, so the state is taken from the loop that calls the loader.
"""

import inspect
from typing import Any

_WITHHELD = "_combined_loader_states_to_load"
_NEAREST_FRAMES = 12


def standing(loader: Any) -> tuple[int, Any] | None:
    """Returns Lightning's epoch and the state that it withheld, if it is starting this loader."""
    loop = _calling_loop()
    loaders = loop._combined_loader.flattened if loop else []
    stateful = [one for one in loaders if hasattr(one, "load_state_dict")]
    if loader not in stateful:
        return None
    states, state = getattr(loop, _WITHHELD), None
    if len(states) == len(stateful):
        at = stateful.index(loader)
        state, states[at] = states[at], None  # a loader that is built for a later epoch gets none
    return loop.epoch_progress.current.processed, state


def _calling_loop() -> Any:
    frame = inspect.currentframe()
    for _ in range(_NEAREST_FRAMES):
        if frame is None:
            break
        if frame.f_code.co_name == "setup_data" and hasattr(frame.f_locals.get("self"), _WITHHELD):
            return frame.f_locals["self"]
        frame = frame.f_back
    return None
