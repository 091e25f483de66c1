import argparse

from benchmarks.zoo import store
from benchmarks.zoo.models import MODELS

parser = argparse.ArgumentParser("python -m benchmarks.zoo", description="List or fetch models.")
parser.add_argument("command", choices=["list", "fetch", "export"])
parser.add_argument("names", nargs="*", metavar="NAME", help="default: all")
parser.add_argument("--out", help="for `export`, which `fetch` calls")
args = parser.parse_args()
if unknown := set(args.names) - set(MODELS):
    parser.error(f"unknown {sorted(unknown)}; choose from {', '.join(MODELS)}")

if args.command == "export":
    store.export(*args.names, args.out)
elif args.command == "fetch":
    store.fetch(args.names or MODELS)
else:
    for name in args.names or MODELS:
        size = sum(file.stat().st_size for file in store.location(name).parent.glob("*"))
        print(f"{name:18}{f'{size / 1e6:.1f} MB' if size else 'missing':>9}  {MODELS[name].notes}")
