"""Extracts the server's HTTP routes, SQS actions and AMQP methods from its source code.

Every Rust file of the server is searched, so the module layout does not matter. Finding nothing of a kind is an error,
and so is a registration in an unrecognized form.
"""

import re

from .system import REPOSITORY

SOURCE_DIRECTORY = REPOSITORY / "crates/siding-server/src"

_UPDATE_HINT = "update tests/faults/harness/surface.py"
# By the path template of each `.route(&format!(…))` in a loop, the pattern of the values that the loop substitutes.
_LOOP_VALUE_PATTERNS = {
    "/{}": r'\(\s*"([^"]+)",\s*MethodFilter::',
    "/queues/{{name}}/{}": r'\(\s*"([^"]+)",\s*MethodFilter::',
    "/assets/{}": r'\(\s*"([^"]+)",\s*"\w+/',
}
# The calls that serve unregistered paths: the 404 handler, and the embedded router, which forwards to the same routes.
_EXPECTED_CATCH_ALL_CALLS = ["fallback", "fallback_service"]
# A `match` is recognized as the dispatcher of a protocol by these arms.
_SQS_DISPATCH_ACTIONS = {"SendMessage", "CreateQueue"}
_AMQP_START_OK_ID = "(10, 11)"


def _read_sources() -> dict[str, str]:
    """Returns the text of each Rust file, without comment lines, by relative path."""
    return {
        path.relative_to(SOURCE_DIRECTORY).as_posix(): re.sub(r"(?m)^\s*//.*$", "", path.read_text())
        for path in sorted(SOURCE_DIRECTORY.rglob("*.rs"))
    }


def _find_required(pattern: str, text: str, location: str) -> list[str]:
    matches = re.findall(pattern, text)
    assert matches, f"pattern {pattern} matches nothing in {location}; {_UPDATE_HINT}"
    return matches


def _find_match_arms(scrutinee_pattern: str, text: str) -> list[list[str]]:
    """Returns the arm patterns of each `match` on `scrutinee_pattern`. Relies on rustfmt's indentation."""
    expressions = re.findall(rf"(?ms)^( *)[^\n]*\bmatch {scrutinee_pattern} \{{\n(.*?)^\1\}}", text)
    return [
        [line.split("=>")[0].strip(" |") for line in re.findall(rf"(?m)^{indent}    ([^\s{{}})\]].*)", body)]
        for indent, body in expressions
    ]


def find_http_paths() -> set[str]:
    """Returns every path except those registered with `routes!`, which the OpenAPI document lists."""
    # Message routing also has methods named `route`.
    sources = {name: text for name, text in _read_sources().items() if re.search(r"axum|\bRouter\b|routes\(", text)}
    catch_all_pattern = r"\.(nest|nest_service|route_service|fallback|fallback_service)\("
    catch_alls = sorted((call, name) for name, text in sources.items() for call in re.findall(catch_all_pattern, text))
    calls = [call for call, _ in catch_alls]
    assert calls == _EXPECTED_CATCH_ALL_CALLS, f"cannot determine the paths served by {catch_alls}; {_UPDATE_HINT}"

    paths = set()
    for name, text in sources.items():
        for argument in re.findall(r"[.:]route\(\s*([^,]*)", text):
            if literal := re.fullmatch(r'"(/[^"]*)"', argument):
                paths.add(literal[1])
                continue
            format_string = argument.removeprefix('&format!("').removesuffix('")')
            template = re.sub(r"\{\w+\}$", "{}", format_string)
            assert template in _LOOP_VALUE_PATTERNS, (
                f"cannot determine the path of route({argument}) in {name}; {_UPDATE_HINT}"
            )
            paths |= {template.format(value) for value in _find_required(_LOOP_VALUE_PATTERNS[template], text, name)}
    assert paths, f"found no HTTP route in {SOURCE_DIRECTORY}; {_UPDATE_HINT}"
    return paths


def find_sqs_actions() -> set[str]:
    """Returns the arms of every `match` on `action` in the directory that dispatches SQS requests."""
    arms_by_directory: dict[str, list[str]] = {}
    for name, text in _read_sources().items():
        directory = name.rpartition("/")[0]
        for arms in _find_match_arms(r"[&*]*[\w.]*action[\w.()]*", text):
            arms_by_directory.setdefault(directory, []).extend(arm for arm in arms if arm != "_")

    actions = set()
    for directory, arms in arms_by_directory.items():
        if any(f'"{action}"' in arm for action in _SQS_DISPATCH_ACTIONS for arm in arms):
            for arm in arms:
                actions.update(_find_required(r'"(\w+)"', arm, f"the arm `{arm}` in {directory}/"))
    assert actions, f"found no `match` on SQS actions in {SOURCE_DIRECTORY}; {_UPDATE_HINT}"
    return actions


def find_amqp_methods() -> set[tuple[int, int]]:
    """Returns the class ID and method ID of each method that the server decodes."""
    text = "\n".join(_read_sources().values())
    constants = dict(re.findall(r"const (\w+): \w*Id = (\(\d+, \d+\));", text))
    id_pattern = r"\((\d+), (\d+(?: \| \d+)*)\)"

    def expand_constants(arm: str) -> str:
        return re.sub(r"(?:\w+::)*\b([A-Z][A-Z_]*)\b", lambda name: constants.get(name[1], name[0]), arm)

    ids: set[tuple[int, int]] = set()
    for raw_arms in _find_match_arms(r"\w*id", text):
        arms = [expand_constants(arm) for arm in raw_arms]
        if _AMQP_START_OK_ID not in arms:
            continue
        for arm in arms:
            is_catch_all = re.fullmatch(r"\([a-z_]+, [a-z_]+\)|_", arm)
            if is_catch_all:
                continue
            unparsed = re.sub(id_pattern, "", arm).strip(" |")
            assert not unparsed, f"cannot determine the AMQP methods of the arm `{arm}`; {_UPDATE_HINT}"
            for class_id, method_ids in re.findall(id_pattern, arm):
                ids.update((int(class_id), int(method_id)) for method_id in method_ids.split("|"))
    assert ids, f"found no `match` on AMQP method IDs in {SOURCE_DIRECTORY}; {_UPDATE_HINT}"
    return ids
