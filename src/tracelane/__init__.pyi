from .conventions import (
    CONVERSATION_ID_ATTRIBUTE as CONVERSATION_ID_ATTRIBUTE,
    CONVERSATION_ID_HEADER as CONVERSATION_ID_HEADER,
    MAX_SESSION_ID_LENGTH as MAX_SESSION_ID_LENGTH,
    SESSION_ID_HEADER as SESSION_ID_HEADER,
)
from .sdk.config import TracelaneConfig as TracelaneConfig, __version__ as __version__
from .sdk.instrumentation import (
    auto_instrument as auto_instrument,
    instrument_anthropic as instrument_anthropic,
    instrument_autogen as instrument_autogen,
    instrument_azure_openai as instrument_azure_openai,
    instrument_bedrock as instrument_bedrock,
    instrument_browserbase as instrument_browserbase,
    instrument_claude_code as instrument_claude_code,
    instrument_composio as instrument_composio,
    instrument_crewai as instrument_crewai,
    instrument_e2b as instrument_e2b,
    instrument_firecrawl as instrument_firecrawl,
    instrument_haystack as instrument_haystack,
    instrument_langchain as instrument_langchain,
    instrument_langgraph as instrument_langgraph,
    instrument_letta as instrument_letta,
    instrument_litellm as instrument_litellm,
    instrument_llamaindex as instrument_llamaindex,
    instrument_magentic_one as instrument_magentic_one,
    instrument_mcp as instrument_mcp,
    instrument_mem0 as instrument_mem0,
    instrument_openai as instrument_openai,
    instrument_openai_agents as instrument_openai_agents,
    instrument_openai_async as instrument_openai_async,
    instrument_openrouter as instrument_openrouter,
    instrument_pinecone as instrument_pinecone,
    instrument_pydantic_ai as instrument_pydantic_ai,
    instrument_qdrant as instrument_qdrant,
    instrument_smolagents as instrument_smolagents,
    instrument_vertexai as instrument_vertexai,
)
from .sdk.lifecycle import init as init, shutdown as shutdown
from .sdk.prompts import Prompt as Prompt, get_prompt as get_prompt, use_prompt as use_prompt
from .sdk.sessions import (
    get_session as get_session,
    get_user as get_user,
    session_headers as session_headers,
    set_session as set_session,
    set_user as set_user,
    use_session as use_session,
    use_user as use_user,
)
