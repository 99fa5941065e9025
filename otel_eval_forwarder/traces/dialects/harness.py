"""What frameworks write to the model under the role `user`, around the user's words or in their place."""

import re

from otel_eval_forwarder.traces.conversation import Message, Part, Text

_CREW_TASK = "\nCurrent Task: "
_CREW_END = re.compile(
    r"\n\n(This is the expected criteria for your final answer|This is the context you're working with"
    r"|Begin! This is VERY important|Provide your complete response)"
)
_ADK_QUOTE = "For context:"
_FOLLOW_UPS = (
    "Analyze the tool result. If requirements are met",  # CrewAI.
    "The tool call above generated the attached media",  # Agno.
)
_RETRY = "\n\nFix the errors and try again."  # Pydantic AI.
_OPENINGS = (_CREW_TASK.lstrip(), _ADK_QUOTE, *_FOLLOW_UPS)


def users_own(message: Message) -> Message:
    """The message without a framework's wrapping. One that is all the framework's gets the role `context`."""
    text = message.text
    if not text.startswith(_OPENINGS) and not text.endswith(_RETRY):
        return message
    match message.parts:
        case (Text(content), *others) if content.startswith(_CREW_TASK):
            task: Part = Text(_CREW_END.split(content.removeprefix(_CREW_TASK), maxsplit=1)[0])
            return Message.of("user", [task, *others])
    quotes_agent = text.startswith(_ADK_QUOTE) and len(message.parts) > 1 and "\n[" in text
    if quotes_agent or text.startswith(_FOLLOW_UPS) or text.endswith(_RETRY):
        return Message("context", message.parts, text)
    return message
