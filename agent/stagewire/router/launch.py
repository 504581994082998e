"""vllm-router's own main, with the one setting that its command line lacks.

python -m stagewire.router.launch [URL THAT CHECKS API KEYS, or ""] [vllm-router's arguments]
"""

import sys

from vllm_router.launch_router import launch_router, parse_router_args

if __name__ == "__main__":
    arguments = parse_router_args(sys.argv[2:])
    arguments.api_key_validation_urls = [sys.argv[1]] if sys.argv[1] else []
    launch_router(arguments)
