"""What `monailabel start_server --app .` loads."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent / "lib"))

from adaptlabel.server.app import AdaptLabelApp  # noqa: F401
