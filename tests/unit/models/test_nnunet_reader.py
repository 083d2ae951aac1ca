import nibabel
import numpy as np
import pytest

from adaptlabel.data.scan import Scan
from adaptlabel.models.source_model import SourceModel
from adaptlabel.utils.errors import InputError
from support.bundles import CPU, compute_agreement, create_noise_scan, save_scan, segment_scan
from support.nnunet_results import TOTALSEGMENTATOR_PATH, create_nnunet


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"preprocessor_name": "MyPreprocessor"}, "preprocessor_name='MyPreprocessor'"),
        ({"plans": {"label_manager": "MyManager"}}, "label_manager='MyManager'"),
        ({"resampling_fn_data": "my_resampling"}, "resampling_fn_data='my_resampling'"),
        ({"resampling_fn_probabilities": "my_resampling"}, "resampling_fn_probabilities='my_resampling'"),
        ({"normalization_schemes": ["MyNormalization"]}, "normalization_schemes 'MyNormalization'"),
        ({"previous_stage": "3d_lowres"}, "cascade"),
        ({"dataset": {"orientation": "LRS"}}, "orientation='LRS'"),
        ({"dataset": {"inference_tool": "other"}}, "inference_tool"),
        ({"folds": ()}, "no fold"),
    ],
)
def test_unsupported_setting_is_named(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        SourceModel(create_nnunet(tmp_path / "model", **options), CPU)


def test_several_configurations_are_listed(tmp_path):
    create_nnunet(tmp_path / "first")
    create_nnunet(tmp_path / "second")

    with pytest.raises(InputError, match="first, second"):
        SourceModel(tmp_path, CPU)


def test_fold_directory_selects_one_fold(tmp_path):
    spec = SourceModel(create_nnunet(tmp_path / "model", folds="01") / "fold_1", CPU).spec

    assert (spec.checkpoint.parent.name, spec.fold_checkpoints) == ("fold_1", ())


def test_adaptation_starts_from_fold_all(tmp_path):
    model = SourceModel(create_nnunet(tmp_path / "model", folds=["0", "all"]), CPU)

    assert model.spec.checkpoint.parent.name == "fold_all"


@pytest.mark.parametrize("path", [TOTALSEGMENTATOR_PATH, ".totalsegmentator/nnunet/results/Dataset150_icb_v0/model"])
def test_totalsegmentator_directory_implies_ras(tmp_path, path):
    assert SourceModel(create_nnunet(tmp_path / path).parent, CPU).spec.orientation == "RAS"


def test_mrsegmentator_version_file_implies_lps(tmp_path):
    directory = create_nnunet(tmp_path / "weights")
    (directory / "version.json").write_text('{"weights_version": 1.2}')

    assert SourceModel(directory, CPU).spec.orientation == "LPS"


def test_validation_masks_fix_orientation(tmp_path):
    directory = create_nnunet(tmp_path / "model")
    scan = create_noise_scan()
    expected = segment_scan(directory, scan)
    (directory / "fold_0/validation").mkdir()
    save_scan(scan, directory / "fold_0/validation/case.nii.gz")
    reorientation = np.array([[2, 1], [0, -1], [1, 1]])
    image = nibabel.Nifti1Image(scan.voxels, scan.affine).as_reoriented(reorientation)

    mask = segment_scan(directory, Scan(np.asarray(image.dataobj), image.affine))

    assert compute_agreement(mask, nibabel.apply_orientation(expected, reorientation)) > 0.9999
