"""The slash commands about models: `/show`, `/list`, `/load` and `/save`."""

import textwrap

from stoker.cli import model_views
from stoker.cli.chat.session import Session
from stoker.cli.terminal import show, show_status
from stoker.client.names import anchored, canonical
from stoker.describe import parameter_lines
from stoker.errors import InputError, NotFoundError
from stoker.models.model import ModelfileInstructions
from stoker.models.names import parse_name
from stoker.models.store import Store

_ABSENT = {"license": "license", "system": "system message", "template": "prompt template"}


def show_part(part: str, session: Session, text: str) -> None:
    """As in Ollama, the chat's own system message and parameters are part of what is shown."""
    chat, place = session.chat, session.connection.place
    if part == "parameters":
        _show_parameters("Model", place.describe(ModelfileInstructions()).parameters)
        _show_parameters("User", parameter_lines(chat.parameters))
        return
    shown = place.describe(
        ModelfileInstructions(system=chat.system or "", parameters=chat.parameters)
    )
    if part == "info":
        model_views.show_info(shown)
    elif value := getattr(shown, part):
        show(value.removesuffix("\n") + "\n")
    else:
        show_status(f"No {_ABSENT.get(part, part)} was specified for this model.")


def _show_parameters(owner: str, lines: str) -> None:
    show(f"{owner} defined parameters:\n{textwrap.indent(lines or 'None.', '  ')}\n")


def list_models(session: Session, text: str) -> None:
    session.connection.place.show_list(text)


def load(session: Session, text: str) -> None:
    if not text:
        raise InputError("Write /load MODEL. /list shows the models.")
    reference = anchored(text.strip("\"'"), Store(session.settings.paths))
    show_status(f"Loading model '{text}'")
    try:
        place = session.finder.find(reference)
    except NotFoundError:
        raise NotFoundError(
            f"Couldn't find model '{text}'. /list shows the models, and `stoker pull` gets more."
        ) from None
    session.switch(reference, place)
    show_model_messages(session)


def save(session: Session, text: str) -> None:
    if not text:
        raise InputError("Write /save MODEL, with a name for the new model.")
    parse_name(text)
    chat, place = session.chat, session.connection.place
    # New messages replace those of the base, and with none they are inherited.
    turns = [message.as_json() for message in chat.messages]
    messages = (*place.messages(), *turns) if turns else ()
    place.save_as(
        text,
        ModelfileInstructions(
            system=chat.system or "", parameters=chat.parameters, messages=messages
        ),
    )
    show_status(f"Created new model '{text}'")
    if canonical(text) == canonical(place.name):
        # The turns are now the model's own, and would reach it twice.
        session.switch(text, session.finder.find(text))


def show_model_messages(session: Session) -> None:
    for message in session.connection.place.messages():
        if message.get("role") == "user":
            show_status(f">>> {message.get('content', '')}")
        elif message.get("role") == "assistant":
            show_status(f"{message.get('content', '')}\n")
