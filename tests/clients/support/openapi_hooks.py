"""Hooks that schemathesis loads through SCHEMATHESIS_HOOKS."""

import schemathesis


@schemathesis.hook
def before_call(context, case, kwargs):
    # A generated wait time would block each reserve on an empty queue for up to a minute.
    if isinstance(case.body, dict):
        for name, value in case.body.items():
            if name.startswith("wait") and isinstance(value, int | float) and value > 0:
                case.body[name] = 0
