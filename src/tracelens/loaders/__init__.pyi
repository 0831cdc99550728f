from .base import TaskLoader as TaskLoader
from .eval_sets import load_eval_set as load_eval_set
from .json_tasks import JSONTaskLoader as JSONTaskLoader
from .rows import CSVTaskLoader as CSVTaskLoader, JSONLTaskLoader as JSONLTaskLoader
