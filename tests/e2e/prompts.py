"""What the tests ask of the model."""

from servers import EMBEDDING_MODEL, MODEL

QUESTION = "Why is the sky blue?"
MESSAGES = [{"role": "user", "content": QUESTION}]
TEXTS = ["The meter reads joules.", "A receipt has tokens, cost and carbon."]

CHAT = {"model": MODEL, "messages": MESSAGES, "max_tokens": 6, "temperature": 0}
COMPLETION = {"model": MODEL, "prompt": "Once upon a time", "max_tokens": 6, "temperature": 0}
RESPONSE = {"model": MODEL, "input": QUESTION, "max_output_tokens": 6, "temperature": 0}
EMBEDDING = {"model": EMBEDDING_MODEL, "input": TEXTS}
OLLAMA_CHAT = {"model": MODEL, "messages": MESSAGES, "options": {"num_predict": 6}}
OLLAMA_GENERATE = {"model": MODEL, "prompt": QUESTION, "options": {"num_predict": 6}}
STREAM = {"stream": True}
STREAM_WITH_USAGE = {"stream": True, "stream_options": {"include_usage": True}}


def repeating(word, times):
    """Makes llama.cpp say one token again and again, whatever shares its batch. Each has a frame of its own."""
    return {"logit_bias": {word: 100}, "max_tokens": times}


def _weather_exchange(city):
    call = {"id": city, "type": "function", "function": {"name": "get_weather", "arguments": f'{{"city":"{city}"}}'}}
    return [
        {"role": "user", "content": f"What is the weather in {city}?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
    ]


_CITY = {"type": "string", "enum": ["Oslo", "Paris", "Rome"]}
_PARAMETERS = {"type": "object", "properties": {"city": _CITY}, "required": ["city"]}
# The model is too small to call a tool unless it has calls to copy.
TOOL_CALL = {
    **CHAT,
    "messages": [*_weather_exchange("Rome"), *_weather_exchange("Oslo"), _weather_exchange("Paris")[0]],
    "tools": [{"type": "function", "function": {"name": "get_weather", "parameters": _PARAMETERS}}],
    "tool_choice": "required",
    "max_tokens": 60,
}
