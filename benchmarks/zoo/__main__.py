import argparse

from benchmarks.zoo import store
from benchmarks.zoo.models import MODELS

parser = argparse.ArgumentParser("python -m benchmarks.zoo", description="List or fetch models.")
parser.add_argument("command", choices=["list", "fetch", "export"])
parser.add_argument("names", nargs="*", metavar="NAME", help="default: all")
parser.add_argument("--out", help="for `export`, which `fetch` calls")
args = parser.parse_args()
if unknown := set(args.names) - set(store.SOURCES):
    parser.error(f"unknown {sorted(unknown)}; choose from {', '.join(store.SOURCES)}")

if args.command == "export":
    store.export(*args.names, args.out)
elif args.command == "fetch":
    store.fetch(args.names or store.SOURCES)
else:
    for name in args.names or store.SOURCES:
        size = sum(file.stat().st_size for file in store.location(name).parent.glob("*"))
        notes = MODELS[name].notes if name in MODELS else "A tiny decoder with random weights."
        print(f"{name:20}{f'{size / 1e6:.1f} MB' if size else 'missing':>9}  {notes}")
