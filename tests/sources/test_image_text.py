import pytest

from es_acg.sources.image_text import extract_name_words


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("golden_retriever-on.beach", "golden retriever on beach"),
        ("redPandaNYCZoo", "red Panda NYC Zoo"),
        ("iPhone Airbus_A380 (2)", "iPhone Airbus A380"),
        ("dog12", "dog 12"),
        ("my%20cafe\u0301", "my café"),
        ("熊猫_01", "熊猫 01"),
        ("IMG_4032_sunset", "sunset"),
        ("sunset-1024x768", "sunset"),
        ("photo of uncle sam", "photo of uncle sam"),
        ("sam_2019_birthday", "sam 2019 birthday"),
        ("101_DOGS", "101 DOGS"),
    ],
)
def test_extract_name_words_with_descriptive_name_returns_words(name, expected):
    assert extract_name_words(name) == expected


@pytest.mark.parametrize(
    "name",
    [
        *["IMG_4032", "IMG_E4032", "img4032 (1)", "_MG_0042", "DSC01234", "_DSC0042", "DSCN0042", "P1010001"],
        *["PXL_20240131_120000123.MP", "DJI_0042", "GOPR0042", "20240131_120000", "IMG-20240131-WA0003", "0042"],
        *["Screenshot 2024-01-31 at 12.00.00 PM", "WhatsApp Image 2024-01-31 at 12.00.00", "DCIM", "100CANON"],
        *["3f2504e0-4f89-11d3-9a0c-0305e82c3301", "d41d8cd98f00b204e9800998ecf8427e", "SAM_0042", "101_PANA"],
    ],
)
def test_extract_name_words_with_generated_name_returns_empty_string(name):
    assert extract_name_words(name) == ""
