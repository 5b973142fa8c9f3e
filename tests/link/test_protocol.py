"""A drafter written from docs/protocol.md alone, with no part of Spectre, serves a real target."""

import hashlib
import struct
import threading

import msgspec
import zmq

from benchmarks.rigs.servers import Server, free_port, wait_until
from tests.support.models import byte_tokenizer, greedy_answer, save


def run_drafter(socket, model, vocabulary, stop):
    entries = sorted((index, text.encode()) for text, index in vocabulary.items())
    digest = hashlib.sha256(b"".join(struct.pack("<II", i, len(t)) + t for i, t in entries))
    welcome = {"type": "welcome", "version": 1, "fingerprint": digest.hexdigest(), "window": 512}
    sessions = {}
    while not stop.is_set():
        if not socket.poll(50):
            continue
        peer, frame = socket.recv_multipart()
        message, replies = msgspec.msgpack.decode(frame), []
        for ask in message.get("asks", []):
            tokens, branches = sessions.setdefault((peer, ask["session"]), []), []
            tokens += ask["tokens"]
            if depth := ask.get("depth", 0):
                pending = ask.get("pending", [])
                new = pending + greedy_answer(
                    model, tokens + pending, depth + ask.get("outcomes", 0)
                )
                branches = [{"start": len(tokens), "assumed": new[:-depth], "drafts": new[-depth:]}]
            replies.append(
                {"session": ask["session"], "round": message["round"], "branches": branches}
            )
        answer = welcome if message["type"] == "hello" else {"type": "drafts", "replies": replies}
        socket.send_multipart([peer, msgspec.msgpack.encode(answer)])


def test_the_page_is_enough_to_write_a_drafter(model, tmp_path):
    link, stop = f"tcp://127.0.0.1:{free_port()}", threading.Event()
    with zmq.Context() as context, context.socket(zmq.ROUTER) as socket:
        socket.linger = 0
        socket.bind(link)
        arguments = socket, model, byte_tokenizer().get_vocab(), stop
        thread = threading.Thread(target=run_drafter, args=arguments)
        thread.start()
        try:
            with Server(save(model, tmp_path), "--drafter", link, "--policy", "hybrid") as target:
                target.connected()

                def accepted():
                    target.chat("Hello", max_tokens=100, ignore_eos=True)
                    return target.metric("spec_decode_num_accepted_tokens_total")

                wait_until(accepted, "its drafts are accepted")
                assert accepted() == target.metric("spec_decode_num_draft_tokens_total")
        finally:
            stop.set()
            thread.join()
