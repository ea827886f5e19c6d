"""Transcription and speech, relayed as bytes for the models and engines that have them."""

import asyncio

import aiohttp
from aiohttp import web

from stoker.errors import InputError, StokerError
from stoker.server.errors import ApiError, record_failure
from stoker.server.prompting.sizes import require_sizes
from stoker.server.services import Call
from stoker.server.vetting import check_file, vet_media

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
    call = Call.of(request, {"model": fields.get("model")})
    return await _relay(call, "/v1/audio/transcriptions", form)


async def speak(request: web.Request) -> web.StreamResponse:
    call = await Call.read(request)
    require_sizes({name: value for name, value in call.body.items() if name != _VOICE})
    if call.body.get(_VOICE):
        await vet_media(call, call.body, _VOICE)
    return await _relay(call, "/v1/audio/speech", call.body)


async def _relay(call: Call, path: str, body: object) -> web.StreamResponse:
    response = web.StreamResponse()
    try:
        async with call.lease() as instance, instance.open(path, body) as reply:
            response.content_type = reply.content_type
            await response.prepare(call.request)
            async for data in reply.content.iter_any():
                await response.write(data)
    except StokerError as error:
        if response.prepared and call.request.transport:
            # Audio has no place for an error; a broken connection at least is not a whole reply.
            call.request.transport.abort()
            record_failure(error)
            return response
        if getattr(error, "status", None) == 404:
            raise ApiError(501, f"This engine has no {path}. Use a newer one.") from error
        raise
    return response
