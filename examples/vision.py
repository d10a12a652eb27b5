"""Ask about a picture: `python examples/vision.py [PATH_OR_URL]`.

It needs a model that can see, so set a provider's key or ESPY_MODEL: the local model reads text only.
"""

import base64
import sys

from espy import Agent, Image, Message, default_model

# A red square beside a blue one, for when no picture is given.
SAMPLE = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAEAAAAAgAQMAAACYU+zHAAAABlBMVEX/AAAAAP9sof2OAA"
    "AAE0lEQVR42mNgAIL/QMAwysDGAAC+On+Bcjdt7QAAAABJRU5ErkJggg=="
)

picture = Image(sys.argv[1] if len(sys.argv) > 1 else SAMPLE)
agent = Agent("You describe pictures in one sentence.", default_model())
print(agent.ask_sync(Message("user", ["Which colours are in this picture?", picture])))
print(agent.ask_sync("Which of them is on the left?"))  # The picture stays in the conversation.
