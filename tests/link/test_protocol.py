"""A drafter written from docs/protocol.md alone, with no part of Spectre, serves a real target."""

import hashlib
import struct
import threading

import msgspec
import numpy as np
import zmq

from benchmarks.rigs.servers import Server, free_port, wait_until
from tests.support.models import byte_tokenizer, greedy_answer, save


def draft(model, sessions, ask):
    """The reply's fields for an ask's arrays: one greedy branch for each session."""
    ids = np.frombuffer(ask["sessions"], "<i8").tolist()
    committed, pending = (np.frombuffer(ask[name], "<i4") for name in ("committed", "pending"))
    rows = np.frombuffer(ask.get("tokens", b""), "<i4").reshape(len(ids), -1).tolist()
    length, branches = ask.get("length", 0), []
    for session, row, new, drafts in zip(ids, rows, committed, pending, strict=True):
        sessions[session] += row[:new]
        if length:
            branches += greedy_answer(model, sessions[session] + row[new : new + drafts], length)
    if not length:
        return {"sessions": ask["sessions"]}
    return {
        "sessions": ask["sessions"],
        "length": length,
        "outcomes": 1,
        "passed": pending.astype("i1").tobytes(),
        "tokens": np.array(branches, "<i4").tobytes(),
        "scores": b"\xff" * len(branches),
    }


def run_drafter(socket, model, vocabulary, stop):
    entries = sorted((index, text.encode()) for text, index in vocabulary.items())
    digest = hashlib.sha256(b"".join(struct.pack("<II", i, len(t)) + t for i, t in entries))
    welcome = {"type": "welcome", "version": 2, "fingerprint": digest.hexdigest(), "window": 512}
    peers = {}
    while not stop.is_set():
        if not socket.poll(50):
            continue
        peer, frame = socket.recv_multipart()
        message, sessions = msgspec.msgpack.decode(frame), peers.setdefault(peer, {})
        answers = [welcome] if message["type"] == "hello" else []
        reply = {"type": "reply", "id": message.get("id")}
        for session in message.get("closed", []):
            sessions.pop(session, None)
        for opening in message.get("opens", []):
            sessions[opening["session"]] = opening["tokens"]
            answers.append(reply | {"sessions": struct.pack("<q", opening["session"])})
        if message.get("sessions"):
            answers.append(reply | draft(model, sessions, message))
        for answer in answers:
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
