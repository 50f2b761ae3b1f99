from tests.support.commands import output_of


def test_sequences_truncation_pictures_and_refusals_in_the_c_api(sanitized_build, vision_model):
    made = vision_model("qwen2-vl")
    assert output_of(sanitized_build / "tests/check-api", made.text, made.mmproj) == "ok\n"
