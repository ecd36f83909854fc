"""The flags for the model, its chats and its nodes, which `serve` and `run-batch` share."""

from pathlib import Path
from typing import Annotated

import typer

from shunter.checkpoint.overrides import parse_object
from shunter.checkpoint.tokenizer_config import read_chat_template
from shunter.generation.chat import TOOL_CALL_PARSERS, ChatOptions


def node_flag(description: str, *names: str) -> object:
    return typer.Option(
        *names, help=description, rich_help_panel="Nodes, by default from the launcher's environment"
    )


def _chat_flag(description: str) -> object:
    return typer.Option(help=description, rich_help_panel="Chats")


# LaunchCommand reads these two, and commands declare them for --help.
ModelOption = Annotated[str | None, typer.Option("--model", metavar="MODEL", help="The same as MODEL.")]
ConfigFile = Annotated[
    Path | None, typer.Option("--config", help="A YAML file of flags. The command line overrules it.")
]

ChatTemplate = Annotated[str | None, _chat_flag("A Jinja file or its text, in place of the checkpoint's.")]
TemplateKwargs = Annotated[
    str | None, _chat_flag('JSON that a request may overrule, as in {"enable_thinking": false}.')
]
ToolCallParser = Annotated[str, _chat_flag(f"How calls are spelt: {', '.join(TOOL_CALL_PARSERS)}.")]
ReasoningParser = Annotated[str, _chat_flag("`none` leaves reasoning in the content.")]

Nnodes = Annotated[int | None, node_flag("Processes that share the ranks. 1 ignores the launcher.")]
NodeRank = Annotated[int | None, node_flag("This one's number. Node 0 takes the requests.")]
MasterAddr = Annotated[str | None, node_flag("An address of node 0 that the others can reach.")]
MasterPort = Annotated[int | None, node_flag("Where they meet: MASTER_PORT + 1, or 29501.")]


def read_chat_flags(
    chat_template: str | None,
    default_chat_template_kwargs: str | None,
    tool_call_parser: str,
    reasoning_parser: str,
) -> ChatOptions:
    return ChatOptions(
        chat_template=None if chat_template is None else read_chat_template(chat_template),
        default_chat_template_kwargs=parse_object(
            "--default-chat-template-kwargs", default_chat_template_kwargs
        ),
        tool_call_parser=tool_call_parser,
        reasoning_parser=reasoning_parser,
    )
