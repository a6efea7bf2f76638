"""The first token's row on a device, whose model stream has a forward pass queued."""

import torch

from kvferry.engines.sglang.aux_rows import AuxRows
from tests.transport.device.fake_cuda import FakeCuda


def test_a_row_moves_without_waiting_for_the_forward_pass(monkeypatch):
    cuda, forwards = FakeCuda(monkeypatch), []
    cuda.model_streams[1].queued.append(lambda: forwards.append("waited for"))
    buffers = [torch.arange(4 * size, dtype=torch.uint8).view(4, size) for size in (16, 3)]
    sent = [buffer[2].clone() for buffer in buffers]
    rows = AuxRows(buffers, torch.device("cuda", 1))

    rows.pack(2)
    assert cuda.bytes_at(rows.layer[2].data_ptr(), 19).tolist() == torch.cat(sent).tolist()
    for buffer in buffers:
        buffer.zero_()
    rows.unpack(2)
    assert [buffer[2].tolist() for buffer in buffers] == [row.tolist() for row in sent]
    assert not any(buffer[[0, 1, 3]].any() for buffer in buffers)
    assert (forwards, cuda.violations) == ([], [])
