from concurrent.futures import ThreadPoolExecutor

from utils.training.loop import defer_interrupts


def test_defer_interrupts_works_in_a_worker_thread():
    def check_interrupted():
        with defer_interrupts() as is_interrupted:
            return is_interrupted()

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(check_interrupted).result() is False
