from spectre.errors import SetupError as SetupError
from spectre.serving.llm import LLM as LLM
from spectre.serving.llm import Completion as Completion

__version__: str
