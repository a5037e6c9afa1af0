import nibabel
import numpy as np
import pydicom
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pydicom.uid import generate_uid

from sklearn_convkernel.datasets import load_image_folder, load_images


@pytest.fixture
def stack(rng):
    """Five slices of two channels."""
    return rng.integers(1, 4000, size=(5, 20, 24, 2), dtype=np.uint16)


@pytest.mark.parametrize(
    ("axes", "kind"), [("ZCYX", "imagej"), ("ZCYX", "ome"), ("CZYX", "ome"), ("CZYX", "shaped")]
)
def test_a_stacks_axes_are_read_by_name(tiff, load, stack, axes, kind):
    file = tiff(np.einsum(f"ZYXC->{axes}", stack), metadata={"axes": axes}, **{kind: True})
    assert_array_equal(load(file, raw=True), stack)


def test_times_are_channels_in_any_stored_order(tiff, load, stack):
    series = np.stack([stack, stack[::-1]])
    for axes in ("TZCYX", "CTZYX"):
        file = tiff(np.einsum(f"TZYXC->{axes}", series), metadata={"axes": axes}, ome=True)
        assert_array_equal(load(file, raw=True), np.concatenate(series, axis=3))


@pytest.mark.parametrize("options", [{}, {"metadata": None}])
def test_three_sides_make_slices_of_unnamed_pages(tiff, load, stack, options):
    assert_array_equal(load(tiff(stack[..., 0], **options), (5, 20, 24), raw=True), stack[..., :1])
    for page in stack[..., 0]:
        file = tiff(page, "2.tif", append=True, **options)
    assert_array_equal(load(file, (5, 20, 24), raw=True), stack[..., :1])
    with pytest.raises(ValueError, match="one image, and size asks for volumes"):
        load(tiff(stack[0, ..., 0]), (5, 20, 24))


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_stacks_of_unlike_depths_are_resampled(root, tiff, tmp_path, dtype):
    for depth in (12, 30):
        ramp = (np.arange(depth) + 0.5) / depth * 240
        values = np.broadcast_to(ramp[:, None, None], (depth, 8, 8)).astype(dtype)
        tiff(values, f"{depth}/1.tif", imagej=True, metadata={"axes": "ZYX"})
    with pytest.raises(ValueError, match=r"(?s)size=\(depth, height, width\).*12 slices of 1 band"):
        load_image_folder(root, 4)
    images = load_image_folder(root, (6, 4, 4), raw=True, memmap_path=tmp_path / "all.npy").images
    assert (images.shape, images.dtype) == ((2, 6, 4, 4, 1), dtype)
    assert_allclose(images[:, 1:-1, 0, 0, 0], [[60, 100, 140, 180]] * 2, atol=1)


def test_nifti_is_rescaled_and_turned(root, stack):
    expected = stack[..., :1] * 0.5 - 1000
    # NIfTI's own axes run to the right, to the front and up.
    upright = nibabel.Nifti1Image(stack[::-1, ::-1, ::-1, 0].T, np.diag([1, 1, 3, 1]))
    for name, image in {
        "1.nii": upright,
        "2.nii.gz": upright.as_reoriented([[2, -1], [0, 1], [1, -1]]),
    }.items():
        image.header.set_slope_inter(0.5, -1000)
        nibabel.save(image, root / name)
    assert_array_equal(load_images(root, (20, 24)).images, [expected] * 2)
    assert_array_equal(load_images(root / "1.nii", (20, 24), raw=True).images[0], stack[..., :1])


def write_dicom(file, pixels, photometric="MONOCHROME2", **tags):
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = pydicom.uid.CTImageStorage
    dataset.set_pixel_data(np.ascontiguousarray(pixels), photometric, 12)
    dataset.update(tags)
    file.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(file, enforce_file_format=True)
    return file


def test_a_dicom_series_is_one_volume_whatever_its_order_and_its_rescaling(root, rng, stack):
    for name, way in (("supine", 1), ("prone", -1)):
        tags = {
            "SeriesInstanceUID": generate_uid(),
            "ImageOrientationPatient": [way, 0, 0, 0, way, 0],
        }
        for number, at in enumerate(rng.permutation(5)):
            own = {"ImagePositionPatient": [0, 0, -3 * int(at)], "RescaleIntercept": -1024 - number}
            pixels = stack[at, ::way, ::way, 0] + np.uint16(number)
            write_dicom(root / name / f"IM{number}", pixels, RescaleSlope=1, **tags, **own)
    data = load_image_folder(root, (5, 20, 24))
    assert_array_equal(data.images, [stack[..., :1] - 1024.0] * 2)
    assert data.target.tolist() == [0, 1]
    slices = load_images(root / "prone", (20, 24), keep_grey=True).images
    assert_array_equal(np.sort(slices, axis=0), np.sort(data.images[0], axis=0))
    write_dicom(root / "prone" / "echo", pixels, **tags, **own)
    with pytest.raises(ValueError, match="several images in one place"):
        load_image_folder(root, (5, 20, 24))


def test_an_enhanced_dicom_file_has_its_tags_in_groups(root, load, stack):
    def group(**sequences):
        (item := pydicom.Dataset()).update({name: [tags(**at)] for name, at in sequences.items()})
        return item

    def tags(**values):
        (item := pydicom.Dataset()).update(values)
        return item

    shared = group(
        PlaneOrientationSequence={"ImageOrientationPatient": [1, 0, 0, 0, 1, 0]},
        PixelValueTransformationSequence={"RescaleSlope": 2, "RescaleIntercept": 1},
    )
    own = [group(PlanePositionSequence={"ImagePositionPatient": [0, 0, at]}) for at in range(5)]
    groups = {"SharedFunctionalGroupsSequence": [shared], "PerFrameFunctionalGroupsSequence": own}
    assert_array_equal(
        load(write_dicom(root / "1.dcm", stack[..., 0], **groups)), 2 * stack[::-1, ..., :1] + 1
    )


def test_a_radiograph_is_bright_where_it_is_shown_so(root, load, stack):
    file = write_dicom(root / "1.dcm", 4095 - stack[0, ..., 0], "MONOCHROME1")
    assert_array_equal(load(file), stack[0, ..., :1])


def test_damaged_scans_are_listed(root, save, stack):
    whole = write_dicom(root / "good.dcm", stack[..., 0]).read_bytes()
    for name, content in {
        "cut.dcm": whole[:-99],
        "head.dcm": whole[:141],
        "1.nii.gz": b"?",
    }.items():
        save(name, content)
    data = load_images(root, (5, 4, 4), skip_broken=True)
    assert (len(data.images), len(data.skipped)) == (1, 3)


def write_series(folder, heights, uid=None, plane=(1, 0, 0, 0, 1, 0)):
    tags = {
        "SeriesInstanceUID": (uid := uid or generate_uid()),
        "ImageOrientationPatient": [*plane],
    }
    for at in heights:
        pixels = np.full((4, 4), at, np.uint16)
        write_dicom(folder / f"{at}.dcm", pixels, ImagePositionPatient=[0, 0, -at], **tags)
    return uid


def test_slices_fill_their_gaps_and_a_series_may_be_listed_twice(root):
    write_series(root / "a", [0, 1, 2, 4, 6])
    write_series(root / "b", range(7))
    levels = load_images([root / "a", root / "b", root / "a"], (7, 4, 4)).images[:, :, 0, 0, 0]
    assert levels.tolist() == [[0, 1, 2, 4, 4, 6, 6], [*range(7)], [0, 1, 2, 4, 4, 6, 6]]


@pytest.mark.parametrize(
    ("height", "plane", "cause"),
    [(1.001, (1, 0, 0, 0, 1, 0), "in one place"), (1.5, (1, 0, 0, 0, 0, -1), "several planes")],
)
def test_an_echo_or_a_scout_in_a_series_is_named(root, height, plane, cause):
    write_series(root, [height], write_series(root, range(4)), plane)
    with pytest.raises(ValueError, match=cause):
        load_images(root, (4, 4, 4))


def test_frames_with_one_position_and_a_tiff_preamble_are_a_volume(root, load, stack):
    place = {"ImageOrientationPatient": [1, 0, 0, 0, 1, 0], "ImagePositionPatient": [0, 0, 0]}
    file = write_dicom(root / "1.dcm", stack[..., 0], **place)
    file.write_bytes(b"II*\0" + file.read_bytes()[4:])
    assert_array_equal(load(file), stack[::-1, ..., :1])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_stacks_that_tifffile_stores_in_another_shape(tiff, load, stack):
    assert_array_equal(load(tiff(stack), (5, 20, 24), raw=True), stack)
    file = tiff(stack[:3, ..., 0], metadata={"axes": "ZYX"})
    assert_array_equal(load(file, raw=True), stack[:3, ..., :1])


def test_a_file_of_an_ome_set_does_not_mix_its_channels_with_its_slices(tiff, load, stack):
    links = "".join(f"<TiffData><UUID>urn:uuid:{at}</UUID></TiffData>" for at in range(2))
    xml = f'<?xml version="1.0"?><OME><Image><Pixels SizeZ="5">{links}</Pixels></Image></OME>'
    file = tiff(stack[..., 0], description=xml, metadata=None)
    assert_array_equal(load(file, (5, 20, 24), raw=True), stack[..., :1])
    file = tiff(np.moveaxis(stack, 3, 1).reshape(10, 20, 24), description=xml, metadata=None)
    with pytest.raises(ValueError, match="one file of an OME set"):
        load(file, (5, 20, 24))


def test_an_ome_file_whose_sizes_are_in_a_companion_file_gives_its_pages(tiff, load, stack):
    link = '<BinaryOnly MetadataFile="all.companion.ome" UUID="urn:uuid:1"/>'
    xml = f'<?xml version="1.0"?><OME UUID="urn:uuid:0">{link}</OME>'
    file = tiff(stack[..., 0], description=xml, metadata=None)
    assert_array_equal(load(file, (5, 20, 24), raw=True), stack[..., :1])
