"""What the MONAI Label extension does in Slicer, with Slicer's library and the extension's client, but no window."""

import importlib.util
import sys
from pathlib import Path

import numpy as np
import slicer
import vtk
from vtk.util.numpy_support import vtk_to_numpy

SegmentationsLogic = slicer.vtkSlicerSegmentationsModuleLogic


def create_extension_client(url, directory):
    path = Path(sys.prefix, "monailabel/plugins/slicer/MONAILabel/MONAILabelLib/client.py")
    spec = importlib.util.spec_from_file_location("extension_client", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.MONAILabelClient(url, str(directory), "slicer user")


def to_vtk_strings(names):
    array = vtk.vtkStringArray()
    for name in names:
        array.InsertNextValue(name)
    return array


def get_node_array(node):
    image = node.GetImageData()
    return np.reshape(vtk_to_numpy(image.GetPointData().GetScalars()), image.GetDimensions(), order="F")


class SlicerScene:
    """A scene with the scan at `image_path`, and one empty segment for each label of the server at `url`."""

    def __init__(self, url, directory, case_id, image_path):
        self.client = create_extension_client(url, directory)
        self.case_id = case_id
        self.info = self.client.info()
        self.session_id = None
        self._directory = directory
        self._scene = slicer.vtkMRMLScene()
        SegmentationsLogic().SetMRMLScene(self._scene)  # Registers the conversions between segment representations.
        self._volume_node = self._load_node("vtkMRMLScalarVolumeNode", image_path)
        self._segmentation_node = self._scene.AddNewNodeByClass("vtkMRMLSegmentationNode")
        self._segmentation_node.SetReferenceImageGeometryParameterFromVolumeNode(self._volume_node)
        self.segmentation = self._segmentation_node.GetSegmentation()
        for name in self.info["labels"]:
            self.segmentation.AddEmptySegment(name, name)

    def run_model(self, model_name, **params):
        config = self.info["models"][model_name]["config"]
        defaults = {name: value[0] if isinstance(value, list) else value for name, value in config.items()}
        params = defaults | {"result_extension": ".nrrd", "result_dtype": "uint8"} | params
        path, fields = self.client.infer(model_name, self.case_id, params, session_id=self.session_id)
        label_values = fields["label_names"]
        names = [name for name in sorted(label_values, key=label_values.get) if name != "background"]
        label_node = self._load_node("vtkMRMLLabelMapVolumeNode", path)
        SegmentationsLogic.ImportLabelmapToSegmentationNode(label_node, self._segmentation_node, to_vtk_strings(names))
        return fields

    def click(self, label_name, point):
        points = {name: [] for name in self.info["labels"]} | {label_name: [point]}
        return self.run_model("odes_clicks", **points, label=label_name)

    def get_segment_mask(self, name):
        return get_node_array(self._export_segments([name])) > 0

    def paint(self, name, region, overwrite=True):
        """Add `region` to the segment `name`. With `overwrite`, remove it from the others. `name` None only erases."""
        for segment_name in self._list_segment_names():
            mask = self.get_segment_mask(segment_name)
            if segment_name == name or (overwrite and mask[region].any()):
                mask[region] = segment_name == name
                self._replace_segment(segment_name, mask)

    def submit(self, suffix=".nii.gz", **params):
        numbered_names = enumerate(self._list_segment_names(), start=1)
        label_info = [{"name": name, "idx": index} for index, name in numbered_names if name != "background"]
        if suffix == ".seg.nrrd":
            storage_node = slicer.vtkMRMLSegmentationStorageNode()
            data_node = self._segmentation_node
        else:
            storage_node = slicer.vtkMRMLVolumeArchetypeStorageNode()
            data_node = self._export_segments(entry["name"] for entry in label_info)
        path = str(self._directory / f"label{suffix}")
        self._scene.AddNode(storage_node).SetFileName(path)
        assert storage_node.WriteData(data_node)
        return self.client.save_label(self.case_id, path, params={"label_info": label_info} | params)

    def _replace_segment(self, name, mask):
        label_node = self._export_segments([name])
        get_node_array(label_node)[:] = mask
        label_node.GetImageData().Modified()
        self.segmentation.SeparateSegmentLabelmap(name)
        image = SegmentationsLogic.CreateOrientedImageDataFromVolumeNode(label_node)
        mode = SegmentationsLogic.MODE_REPLACE
        SegmentationsLogic.SetBinaryLabelmapToSegment(image, self._segmentation_node, name, mode)

    def _list_segment_names(self):
        segment_count = self.segmentation.GetNumberOfSegments()
        return [self.segmentation.GetNthSegment(index).GetName() for index in range(segment_count)]

    def _load_node(self, class_name, path):
        node = self._scene.AddNewNodeByClass(class_name)
        storage_node = self._scene.AddNewNodeByClass("vtkMRMLVolumeArchetypeStorageNode")
        storage_node.SetFileName(str(path))
        assert storage_node.ReadData(node)
        return node

    def _export_segments(self, names):
        label_node = self._scene.AddNewNodeByClass("vtkMRMLLabelMapVolumeNode")
        segment_ids = to_vtk_strings(names)
        SegmentationsLogic.ExportSegmentsToLabelmapNode(
            self._segmentation_node, segment_ids, label_node, self._volume_node
        )
        return label_node
