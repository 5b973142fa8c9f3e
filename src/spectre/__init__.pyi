from spectre.errors import SetupError as SetupError
from spectre.llm import LLM as LLM
from spectre.llm import Completion as Completion

__version__: str
