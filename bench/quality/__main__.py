from amgn.utils.process import keep_freed_memory
from bench.quality.scores import main

keep_freed_memory()
main()
