import pytest

from bkm_jax.io import DataFileError
from bkm_jax.io.parameters import read_parameters

TEXT = "ns:  200\nmetric: fdist2\nkernel: kgaussian\nlambda: 0.04\nb: 50.0\nnc1: 30\nnc2: 0\n"


@pytest.mark.parametrize(
    "text",
    [
        TEXT,
        "A first run\n" + TEXT,
        "a: run on the cars\n" + TEXT,
        "\ufeffNote: cars\r\n" + TEXT.upper().replace("\n", " # why\r\n\r\n").replace(".", ","),
    ],
)
def test_values(save, text):
    values = read_parameters(save(text))
    assert values == {"ns": 200, "lambda": 0.04, "sigma": 25, "b": 50, "nc1": 30, "nc2": 0}
    assert isinstance(values["ns"], int)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("lamda: 0.1\n" + TEXT, "line 1: 'lamda' is no key. Use lambda"),
        (TEXT.replace("ns: ", "ns"), "line 1: 'ns 200' is not"),
        (TEXT.replace("200", "1,000"), "line 1: ns is '1,000'"),
        (TEXT.replace("200", "1.000"), "line 1: ns is '1.000'"),
        (TEXT.replace("0.04", "0"), "line 4: lambda .* above 0"),
        (TEXT.replace("0.04", "nan"), "line 4: lambda"),
        (TEXT.replace("30", "2.5"), "line 6: nc1 .* whole"),
        (TEXT.replace("kgaussian", "linear"), "line 3: .* Use kgaussian"),
        (TEXT + "b: 2\n", "line 8: b is set on line 5"),
        (TEXT + "m: 1.5\n", "line 8: m .* 0 to 1"),
        (TEXT + "m: 0.3\nchi: 400\n", "line 8: .* both"),
        ("Only a comment\n", "no parameter"),
    ],
)
def test_faults_are_placed(save, text, words):
    with pytest.raises(DataFileError, match=words):
        read_parameters(save(text))
