"""After a fault, a survivor does not compute again the slots that it had finished."""

import signal
from contextlib import closing

import pytest
from jobs import add_worker, history, result_of, slots_computed, wait_until
from kept_cases import train
from programs import Programs, needs_plain_build


@needs_plain_build
@pytest.mark.parametrize(("codec", "deadly_slot"), [("none", 0), ("int8", 2)])
def test_a_program_computes_each_slot_once(cluster, tmp_path, codec, deadly_slot):
    cluster.add("server")
    log = tmp_path / "log"
    log.touch()
    with closing(Programs(cluster, "kept_cases")) as programs:
        alone = programs.start(train, "alone", tmp_path / "other", codec)
        workers = [programs.start(train, "job", log, codec, 2, deadly_slot) for _ in range(2)]
        wait_until(lambda: not all(each.process.is_alive() for each in workers), 90)
        workers.append(programs.start(train, "job", log, codec, 2, deadly_slot))
        survivors = [each for each in workers if each.process.is_alive()]
        assert [each.result() for each in survivors] == [alone.result()] * 2
    assert sorted(log.read_text().split()) == ["0", "1", "2", "3"]
    lines = [history(cluster.state / "jobs" / name) for name in ("job", "alone")]
    assert lines[0] == lines[1]


@pytest.mark.parametrize("frozen", [0, 1])
def test_the_trainer_computes_each_slot_once(cluster, job, tmp_path, frozen):
    """A frozen worker is given up after a lease, by when the other has finished its two slots."""
    settings = {"model.width": 192, "model.context": 128, "train.batch": 48, "train.steps": 7}
    cluster.add("server")
    traces = [tmp_path / f"trace-{index}.json" for index in range(2)]
    workers = [add_worker(cluster, "--trace", trace) for trace in traces]
    submitted = job.submit(cluster, "--wait", settings=settings)
    wait_until(lambda: cluster.last_step("tiny") >= 2, 120)
    workers[frozen].send_signal(signal.SIGSTOP)
    code, result = result_of(submitted)
    assert (code, result["digest"]) == (0, job.train(settings).result["digest"])
    assert history(cluster.state / "jobs/tiny") == history(job.output)
    workers[1 - frozen].terminate()
    workers[1 - frozen].wait(30)
    computed = slots_computed(traces[1 - frozen])
    assert len(set(computed)) == len(computed) > 2 * 7
