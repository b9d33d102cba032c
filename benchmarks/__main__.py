"""Times every feature, one benchmark after another: python -m benchmarks ENGINE_URL"""

import subprocess
import sys

if len(sys.argv) != 2:
    raise SystemExit(__doc__)
engine = sys.argv[1]
for name, *arguments in [
    ["scale", engine],
    ["service.latency", engine],
    ["service.load", engine],
    ["retrieval", "latency", engine],
    ["vectors", "embedded", engine, "--documents", "100000"],
    ["attach", engine],
    ["page"],
    ["embedding"],
    ["input"],
    ["ranking.speed"],
    ["annotation.speed"],
    ["crawling.speed"],
    ["crawling.speed", "--vectors", "--images", "300"],
]:
    print(f"\n## {name}\n", flush=True)
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *arguments], check=True)
