from agent.containers.health import HealthCheck

IMAGE = {"Healthcheck": {"Test": ["CMD", "ping"], "Interval": 2e9, "Retries": 9}}


def test_options_replace_only_their_own_part_of_the_images_check():
    check = HealthCheck.of(IMAGE, {"Interval": 1e9, "Retries": 0})
    assert (check.argv, check.interval, check.retries, check.timeout) == (["ping"], 1, 9, 30)


def test_a_script_stays_out_of_the_arguments():
    check = HealthCheck.of(IMAGE, {"Test": ["CMD-SHELL", "login -p word"]})
    assert list(check.env.values()) == ["login -p word"]
    assert "word" not in " ".join(check.argv)


def test_there_may_be_no_check():
    assert HealthCheck.of(IMAGE, {"Test": ["NONE"]}) is None
    assert HealthCheck.of({}, {"Interval": 1e9}) is None
