"""The MONAI Label app: an `AdaptationEngine` behind MONAI Label's tasks, strategy and datastore."""

import atexit
import shutil
from typing import Any

from monailabel.config import settings as monai_label_settings
from monailabel.interfaces.app import MONAILabelApp
from monailabel.utils.sessions import Sessions

from adaptlabel import __version__
from adaptlabel.engine.factory import CACHE_DIRECTORY, create_engine
from adaptlabel.server.config import resolve_config
from adaptlabel.server.datastore import SiteDatastore
from adaptlabel.server.infer_tasks import BaseInferTask, create_infer_tasks
from adaptlabel.server.monai_label_patch import check_stock_settings, patch_application, shorten_startup_errors
from adaptlabel.server.routes import list_routers
from adaptlabel.server.routes.training import describe_training
from adaptlabel.server.strategy import DomainShiftStrategy
from adaptlabel.server.viewer_labels import list_segment_names
from adaptlabel.utils.errors import ServiceUnavailableError, get_choice
from adaptlabel.utils.runtime import configure_runtime, release_openmp_threads

DESCRIPTION = "Adapts a segmentation model to this site from a few answers"
# OHIF requests "random" regardless of what its menu shows.
STRATEGY_NAMES = ("odes", "random")


class AdaptLabelApp(MONAILabelApp):
    """The object that MONAI Label creates once per server process.

    Args:
        app_dir: The directory of `main.py`.
        studies: A directory of scans, or a DICOMweb URL.
        conf: The options that `resolve_config` accepts.

    Attributes:
        config: The resolved options.
        engine: The engine that every route uses.
        cache_directory: Holds files in transit. It is emptied at each start.
        whole_volume_flags: The `whole_volume_checked` that each annotator last sent with an inference request. Slicer
            sends no options with Submit.

    Raises:
        AdaptLabelError: If an argument is invalid or the state directory cannot be used.
    """

    def __init__(self, app_dir: str, studies: str, conf: dict[str, str]) -> None:
        configure_runtime()
        with shorten_startup_errors():
            check_stock_settings()
            self.config = resolve_config(conf, studies)
            state_directory = self.config.state_directory
            self.engine = create_engine(
                self.config.method,
                studies,
                state_directory,
                frozen=self.config.frozen,
                series_filter=self.config.series_filter,
            )
            self.engine.max_wait_seconds = self.config.max_wait_seconds
            # Deleting is safe only now that the engine has verified and locked the state directory.
            self.cache_directory = state_directory / CACHE_DIRECTORY
            shutil.rmtree(self.cache_directory, ignore_errors=True)
            self.cache_directory.mkdir()
            self.whole_volume_flags: dict[str, bool] = {}
            segment_names = list_segment_names(self.engine.model.labels)
            super().__init__(app_dir, studies, conf, "adaptlabel", DESCRIPTION, __version__, segment_names)

    def init_datastore(self) -> SiteDatastore:
        """Create the view of the cases that the `/datastore` routes serve."""
        return SiteDatastore(self.engine, self.cache_directory)

    def init_infers(self) -> dict[str, BaseInferTask]:
        """Create the models that `/info` lists."""
        return create_infer_tasks(self.engine, self.config.sagtta_methods)

    def init_strategies(self) -> dict[str, DomainShiftStrategy]:
        """Create the strategies behind Next Sample."""
        return dict.fromkeys(STRATEGY_NAMES, DomainShiftStrategy(self.engine))

    def on_init_complete(self) -> None:
        """Install the routes and start background work. MONAI Label calls this before it accepts a request."""
        super().on_init_complete()
        proxy_host = self.config.proxy_host
        patch_application(list_routers(behind_proxy=bool(proxy_host)), proxy_host)
        release_openmp_threads()
        with shorten_startup_errors():
            self.engine.start_background_work()
        atexit.register(shutil.rmtree, self.cache_directory, ignore_errors=True)
        atexit.register(self.engine.close)
        print("\n".join(self._build_startup_lines()), flush=True)

    def info(self) -> dict[str, Any]:
        """Return the body of `/info`, with the engine's status under `site`."""
        return super().info() | describe_training(self.engine) | {"site": self.engine.get_status()}

    def get_infer_task(self, model_name: str) -> BaseInferTask:
        """Return the task that `/info` lists as `model_name`, or raise `NotFoundError`."""
        return get_choice("model", model_name, self._infers)

    def get_strategy(self, strategy_name: str) -> DomainShiftStrategy:
        """Return the strategy that `/info` lists as `strategy_name`, or raise `NotFoundError`."""
        return get_choice("strategy", strategy_name, self._strategies)

    def _build_startup_lines(self) -> list[str]:
        """Describe what is served. The lines go to the log, so they name no case or scan file."""
        scan_source = self.engine.scan_source
        lines = [
            f"adaptlabel serves {self.engine.model.name} on {self.engine.model.device}.",
            f"State folder: {self.config.state_directory}",
        ]
        if not scan_source.list_case_ids():
            # The engine opens even if the archive is down or rejects the login.
            try:
                scan_source.refresh()
            except ServiceUnavailableError as error:
                lines.append(f"Warning: {error}")
        lines.append(f"Cases: {len(scan_source.list_case_ids())}")
        if skipped_count := len(scan_source.list_skipped_files()):
            lines.append(f"Files that belong to no case: {skipped_count}. `adaptlabel data list` gives the reasons.")
        if notice := self.engine.get_status()["notice"]:
            lines.append(notice)
        return lines

    def _load_sessions(self, load: bool = False) -> Sessions:
        session_directory = self.config.state_directory / "sessions"
        return Sessions(str(session_directory), monai_label_settings.MONAI_LABEL_SESSION_EXPIRY)
