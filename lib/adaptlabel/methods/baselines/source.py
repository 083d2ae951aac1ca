"""The two controls, which learn nothing."""

from pydantic import Field

from adaptlabel.methods.base import CaseInput, MethodConfig, Prediction, Predictor, TensorDict


class SourceModelConfig(MethodConfig):
    """Options of the unadapted model."""

    mirror: bool = Field(default=True, description="Whether an nnU-Net averages over flips, as its predictor does.")


class SourceOnly(Predictor[SourceModelConfig]):
    """The unadapted model."""

    name = "source"
    config_type = SourceModelConfig

    def predict(self, case: CaseInput, shared_state: TensorDict) -> Prediction:
        """Segment `case` with the source weights and statistics. `shared_state` is not used."""
        slabs = self.model.iterate_logits(case.volume.slices, mirrored=self.config.mirror)
        return Prediction.from_slabs(case.volume, slabs)


class TestTimeBatchNorm(Predictor[MethodConfig]):
    """The unadapted model, normalizing with each scan's statistics."""

    __test__ = False  # Keeps pytest from collecting the class by its name.
    name = "bn"

    def predict(self, case: CaseInput, shared_state: TensorDict) -> Prediction:
        """Segment `case` with its batch-norm statistics. `shared_state` is not used."""
        network = self.model.create_network()
        return Prediction.from_slabs(case.volume, network.iterate_with_volume_statistics(case.volume.slices))
