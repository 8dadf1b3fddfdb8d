"""A script of the usual kind: a few imports, and little work."""
import argparse
import json
import re

parser = argparse.ArgumentParser()
parser.add_argument("--numbers", default="[20, 22]")
total = sum(json.loads(parser.parse_args().numbers))
print(re.sub("N", str(total), "the answer is N"))
