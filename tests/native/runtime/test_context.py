from tests.support.commands import output_of


def test_sequences_truncation_and_refusals_in_the_c_api(sanitized_build, tiny_as):
    assert output_of(sanitized_build / "tests/check-api", tiny_as("f32")) == "ok\n"
