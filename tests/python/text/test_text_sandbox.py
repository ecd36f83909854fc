"""The quicker sandbox renders and refuses what Jinja's own does."""

import pytest
from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from shunter.text.chat.sandbox import Sandbox


def outcome(environment, expression):
    try:
        return environment.from_string(f"{{{{ {expression} }}}}").render(
            turn={"role": "user", "items": 1, "_own": 2, "pop": 3, "list": [1]}
        )
    except TemplateError as error:
        return type(error), str(error)


@pytest.mark.parametrize(
    "expression",
    [
        "turn.role",
        "turn._own",
        "turn.absent is defined",
        "turn.absent.more",
        "turn.items() | list",
        "turn.pop('role')",
        "turn.__class__.__mro__",
        "turn.list.count(1)",
        "turn.list.append(1)",
        "'{0.__class__.__mro__}'.format(turn)",
    ],
)
def test_an_expression_has_the_same_outcome_each_time(expression):
    expected = outcome(ImmutableSandboxedEnvironment(), expression)
    assert [outcome(Sandbox(), expression) for _ in range(2)] == [expected] * 2
