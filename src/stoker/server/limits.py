"""What one request may hold. docs/limits.md states each of these."""

from stoker.units import MIB

BODY_BYTES = 100 * MIB
LOG_BYTES = 8 * MIB
"""Of a log that is sent to the doctor."""
SLOWEST_BODY_BYTES = 16 * 1024
"""What must arrive of a body in each STOKER_CLIENT_TIMEOUT."""

PROMPT_BYTES = 8 * MIB
"""Of a request's JSON without its media."""
MESSAGES = 10_000
TOOLS = 2048

FIELDS = 256
"""At the top level of a body."""
JSON_DEPTH = 128
JSON_CONTAINERS = 1_000_000
"""Objects and arrays."""
JSON_VALUES = PROMPT_BYTES // 2
JSON_KEYS = 1_000_000
"""Counted by the commas and the colons."""
JSON_MARKS = PROMPT_BYTES
"""Brackets and quotes. Base64 has none, so more would be too much text."""
BATCH = 32_768
"""Inputs to embed, documents to rank, or prompts to complete."""

MEDIA_FILES = 512
IMAGE_BYTES = 32 * MIB
IMAGE_PIXELS = 64_000_000
ALL_PIXELS = 512_000_000
FETCHED_BYTES = 64 * MIB
FETCH_SECONDS = 30
"""Both are for all the URLs of a request."""

SCHEMA_DEPTH = 50
SCHEMA_PARTS = 50_000
"""Of all the schemas of a request, as the engine writes them out."""
OPTIONAL_PROPERTIES = 500
REPETITIONS = 1_000_000
"""The sum of the counts in `minItems`, `maxLength`, `{m,n}` and the like."""
GRAMMAR_BYTES = MIB
