import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from utils.data.cache import read_cache
from utils.data.dataset import FaceDataset, show_batch
from utils.errors import UserError
from utils.formats.dlib_xml import read_boxes


def load_all_faces(dataset):
    return next(iter(DataLoader(dataset, batch_size=len(dataset))))


def test_validation_faces_are_never_augmented(sample):
    cache = read_cache(sample)
    dataset = FaceDataset(sample, "val", size=64, grey=True, profile=1.0, close_eyes=1.0, blur=1.0)
    images, points = load_all_faces(dataset)
    assert images.shape == (cache.is_validation.sum(), 1, 64, 64)
    assert dataset.to_pixels(points) == pytest.approx(cache.faces.points[cache.is_validation], abs=1e-3)
    assert torch.equal(images, load_all_faces(dataset)[0])


def test_training_faces_are_augmented_on_each_access(sample):
    dataset = FaceDataset(sample, size=64)
    assert len(dataset) == (~read_cache(sample).is_validation).sum()
    assert not torch.equal(dataset[0][1], dataset[0][1])


def test_test_faces_have_the_xml_order_and_the_same_crops_as_cached_faces(sample):
    cached_dataset = FaceDataset(sample, "val", size=64)
    xml_dataset = FaceDataset(sample / "ibug/train.xml", "test", size=64)
    assert xml_dataset.faces.files == read_boxes(sample / "ibug/train.xml").files
    image, points = xml_dataset[xml_dataset.faces.files.index(cached_dataset.faces.files[0])]
    assert (image - cached_dataset[0][0]).abs().mean() < 0.01
    assert points.isnan().all()


def test_test_split_of_cache_is_rejected(sample):
    with pytest.raises(UserError, match="must be the test XML"):
        FaceDataset(sample, "test")


@pytest.mark.parametrize("grey", [False, True])
def test_batch_supports_view_after_convolution(sample, grey):
    images, _ = load_all_faces(FaceDataset(sample, "val", size=16, grey=grey))
    features = torch.nn.Conv2d(images.shape[1], 4, 3)(images)
    assert features.view(len(images), -1).shape == (len(images), 4 * 14 * 14)


def test_show_batch_draws_each_face_with_its_points():
    points = torch.rand(3, 5, 2)
    figure = show_batch(torch.zeros(3, 1, 8, 8), points, columns=2)
    assert [len(axes.images) for axes in figure.axes] == [1, 1, 1, 0]
    assert np.asarray(figure.axes[2].collections[0].get_offsets()) == pytest.approx(points[2].numpy())
