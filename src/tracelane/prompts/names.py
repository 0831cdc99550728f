"""Valid prompt and environment names. Every command imports this module, so it uses only the standard library."""

import re
from typing import Literal, get_args

EnvironmentName = Literal["production", "canary", "staging", "dev"]
ENVIRONMENTS: tuple[EnvironmentName, ...] = get_args(EnvironmentName)

PROMPT_NAME_PATTERN = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}")
PROMPT_NAME_RULE = "A prompt's name has up to 128 letters, digits, dots, dashes and underscores."
