"""Prompts and schemas that the small models get right."""

CAPITAL = "What is the capital of France?"
COLOUR = "What colour is this image? Answer in one word."
CITY_SCHEMA = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/City"}},
    "required": ["city"],
    "additionalProperties": False,
    "$defs": {"City": {"enum": ["Paris", "Rome"]}},
}
ZONE_SCHEMA = {
    "type": "object",
    "properties": {"zone": {"$ref": "#/$defs/City"}},
    "required": ["zone"],
    "additionalProperties": False,
    "$defs": {"City": {"enum": ["UTC"]}},
}
PARAMETERS = {"get_weather": CITY_SCHEMA, "get_time": ZONE_SCHEMA}


def user(content):
    return [{"role": "user", "content": content}]
