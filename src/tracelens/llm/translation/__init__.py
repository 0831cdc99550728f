"""Translation of a call between two protocols, through the neutral model of `tracelens.llm.messages`."""
