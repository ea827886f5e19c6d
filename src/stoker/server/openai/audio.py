"""Transcription and speech, relayed as bytes for the models and engines that have them."""

import asyncio

import aiohttp
from aiohttp import web

from stoker.errors import InputError, StokerError
from stoker.inference.call import Call
from stoker.inference.errors import ApiError
from stoker.inference.limits import require_sizes
from stoker.inference.media import check_file, load_media
from stoker.server.errors import record_failure
from stoker.server.services import find_model, open_call, read_object

_VOICE = "speaker_ref_b64"


async def transcribe(request: web.Request) -> web.StreamResponse:
    try:
        fields = await request.post()
    except (ValueError, LookupError) as error:
        raise InputError(f"The form cannot be read: {error}. Send multipart/form-data.") from None
    form = aiohttp.FormData(default_to_multipart=True)
    for name, value in fields.items():
        if isinstance(value, web.FileField):
            value.file.seek(0)
            data = value.file.read()
            await asyncio.to_thread(check_file, data, "file")
            form.add_field(name, data, filename="audio", content_type=value.content_type)
        elif not isinstance(value, str):  # It would reach the engine as an unchecked file.
            raise InputError(f"The form's {name[:64]!r} is not text, and has no filename. Add one.")
        elif name.isascii() and name.isprintable():
            form.add_field(name, value)
    if not isinstance(fields.get("file"), web.FileField):
        raise InputError("`file` is required. Send the audio as a file in multipart/form-data.")
    call = open_call(request, find_model(request, fields.get("model")))
    return await _relay(request, call, "/v1/audio/transcriptions", form)


async def speak(request: web.Request) -> web.StreamResponse:
    body = await read_object(request)
    call = open_call(request, find_model(request, body.get("model")))
    require_sizes({name: value for name, value in body.items() if name != _VOICE})
    if body.get(_VOICE):
        await load_media(body, call.media, _VOICE)
    return await _relay(request, call, "/v1/audio/speech", body)


async def _relay(request: web.Request, call: Call, path: str, body: object) -> web.StreamResponse:
    response = web.StreamResponse()
    try:
        async with call.lease() as lease, lease.open(path, body) as reply:
            response.content_type = reply.content_type
            await response.prepare(request)
            async for data in reply.content.iter_any():
                await response.write(data)
    except StokerError as error:
        if response.prepared and request.transport:
            # Audio has no place for an error; a broken connection at least is not a whole reply.
            request.transport.abort()
            record_failure(request, error)
            return response
        if getattr(error, "status", None) == 404:
            raise ApiError(501, f"This engine has no {path}. Use a newer one.") from error
        raise
    return response
