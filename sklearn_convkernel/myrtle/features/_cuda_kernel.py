"""A layer of many narrow networks in Triton: convolution, offset, ReLU and pooling in one pass.

Activations are (image block, network, channel, y, x, image). With images innermost, every load is
contiguous however few the channels are, weights are scalars, and the image's border is the same for
a whole program. A program walks along a strip of rows, two columns at a time, and pools in
registers, so only pooled activations reach memory. All arithmetic is float32.
"""

import triton
import triton.language as tl


@triton.jit
def convolve(
    source: tl.tensor,
    filters: tl.tensor,
    offsets: tl.tensor,
    target: tl.tensor,
    c_out: tl.tensor,
    C_IN: tl.constexpr,
    IN_HEIGHT: tl.constexpr,
    IN_WIDTH: tl.constexpr,
    STEP: tl.constexpr,
    POOLED: tl.constexpr,
    BLURRED: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    IMAGES: tl.constexpr,
) -> None:
    """The grid is (strips of ROWS rows * blocks of OUTPUTS channels, networks, blocks of images).

    ROWS is even, and OUTPUTS divides `c_out`. A blurred strip needs one more row on each side.
    """
    HEIGHT: tl.constexpr = (IN_HEIGHT + STEP - 1) // STEP
    WIDTH: tl.constexpr = (IN_WIDTH + STEP - 1) // STEP
    STRIPS: tl.constexpr = (HEIGHT + ROWS - 1) // ROWS
    HALVES: tl.constexpr = (WIDTH + 1) // 2
    top = tl.program_id(0) % STRIPS * ROWS
    network = tl.program_id(1).to(tl.int64)
    stack = tl.program_id(2) * tl.num_programs(1) + network
    first_output = tl.program_id(0) // STRIPS * OUTPUTS
    images = tl.arange(0, IMAGES)
    source += stack * (C_IN * IN_HEIGHT * IN_WIDTH * IMAGES) + images
    filters += (network * c_out + first_output) * (C_IN * 9)
    offsets += network * c_out + first_output
    OUT_HEIGHT: tl.constexpr = (HEIGHT + 1) // 2 if POOLED or BLURRED else HEIGHT
    OUT_WIDTH: tl.constexpr = HALVES if POOLED or BLURRED else WIDTH
    AREA: tl.constexpr = OUT_HEIGHT * OUT_WIDTH * IMAGES
    target += (stack * c_out + first_output) * AREA + images
    TALL: tl.constexpr = ROWS + 2 if BLURRED else ROWS

    # For each blurred output: its sum without the column to its right, and its last column.
    unfinished = (tl.zeros((IMAGES,), tl.float32),) * (OUTPUTS * ROWS // 2)
    latest = unfinished
    for half in range(HALVES):
        values = _rectified(
            source,
            filters,
            offsets,
            STEP * (top - (TALL - ROWS) // 2),
            STEP * 2 * half,
            C_IN,
            IN_HEIGHT,
            IN_WIDTH,
            STEP,
            TALL,
            OUTPUTS,
            IMAGES,
        )
        if BLURRED:
            sums, lasts = (), ()
            for at in tl.static_range(OUTPUTS * ROWS // 2):
                left = _blurred(values, 2 * (at // (ROWS // 2) * TALL + at % (ROWS // 2) * 2))
                right = _blurred(values, 2 * (at // (ROWS // 2) * TALL + at % (ROWS // 2) * 2) + 1)
                row = top // 2 + at % (ROWS // 2)
                place = target + at // (ROWS // 2) * AREA + (row * HALVES + half) * IMAGES
                total = latest[at] + 3 * (left + right)
                tl.store(
                    place - IMAGES,
                    (unfinished[at] + left) * 0.015625,
                    (row < OUT_HEIGHT) & (half > 0),
                )
                tl.store(place, total * 0.015625, (row < OUT_HEIGHT) & (half == HALVES - 1))
                sums += (total,)
                lasts += (right,)
            unfinished, latest = sums, lasts
        elif POOLED:
            for at in tl.static_range(OUTPUTS * ROWS // 2):
                row = top // 2 + at % (ROWS // 2)
                place = target + at // (ROWS // 2) * AREA + (row * HALVES + half) * IMAGES
                total = (
                    values[4 * at] + values[4 * at + 1] + values[4 * at + 2] + values[4 * at + 3]
                )
                tl.store(place, total, row < OUT_HEIGHT)
        else:
            for at in tl.static_range(OUTPUTS * ROWS * 2):
                row, column = top + at // 2 % ROWS, 2 * half + at % 2
                place = target + at // (2 * ROWS) * AREA + (row * WIDTH + column) * IMAGES
                tl.store(place, values[at], (row < HEIGHT) & (column < WIDTH))


@triton.jit
def _rectified(
    source: tl.tensor,
    filters: tl.tensor,
    offsets: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    C_IN: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    IMAGES: tl.constexpr,
) -> tl.tuple:
    """The activations (output, row, column) of two columns, flat. Outside the image they are 0."""
    sums = ()
    for output in tl.static_range(OUTPUTS):
        sums += (tl.zeros((IMAGES,), tl.float32) + tl.load(offsets + output),) * (2 * ROWS)
    window = source + ((top - 1) * WIDTH + left - 1) * IMAGES
    for channel in range(C_IN):
        plane = window + channel * (HEIGHT * WIDTH * IMAGES)
        pixels = ()
        for y in tl.static_range(STEP * (ROWS - 1) + 3):
            for x in tl.static_range(STEP + 3):
                inside = (top + y > 0) & (top + y <= HEIGHT) & (left + x > 0) & (left + x <= WIDTH)
                pixels += (tl.load(plane + (y * WIDTH + x) * IMAGES, inside, 0.0),)
        updated = ()
        for output in tl.static_range(OUTPUTS):
            taps = ()
            for tap in tl.static_range(9):
                taps += (tl.load(filters + (output * C_IN + channel) * 9 + tap),)
            for at in tl.static_range(2 * ROWS):
                total = sums[output * 2 * ROWS + at]  # type: ignore[var-annotated]
                for tap in tl.static_range(9):
                    total += (
                        taps[tap]
                        * pixels[(at // 2 * STEP + tap // 3) * (STEP + 3) + at % 2 * STEP + tap % 3]
                    )
                updated += (total,)
        sums = updated
    values = ()
    for at in tl.static_range(OUTPUTS * ROWS * 2):
        row = top + at // 2 % ROWS * STEP
        exists = (row >= 0) & (row < HEIGHT) & (left + at % 2 * STEP < WIDTH)
        values += (tl.where(exists, tl.maximum(sums[at], 0.0), 0.0),)
    return values


@triton.jit
def _blurred(values: tl.tuple, at: tl.constexpr) -> tl.tensor:
    return values[at] + values[at + 6] + 3 * (values[at + 2] + values[at + 4])


@triton.jit
def pool_windows(
    source: tl.tensor,
    weights: tl.tensor,
    target: tl.tensor,
    AREA: tl.constexpr,
    MEANS: tl.constexpr,
    HAS_MAX: tl.constexpr,
    IMAGES: tl.constexpr,
) -> None:
    """One program pools one plane (pixel, image) into (window, image)."""
    plane, images = tl.program_id(0).to(tl.int64), tl.arange(0, IMAGES)
    source += plane * (AREA * IMAGES) + images
    target += plane * ((MEANS + HAS_MAX) * IMAGES) + images
    # The last is the maximum.
    sums = (tl.zeros((IMAGES,), tl.float32),) * (MEANS + 1)
    for pixel in tl.range(AREA, loop_unroll_factor=4):
        value = tl.load(source + pixel * IMAGES)
        updated = ()
        for window in tl.static_range(MEANS):
            updated += (sums[window] + tl.load(weights + window * AREA + pixel) * value,)
        updated += (tl.maximum(sums[MEANS], value),)
        sums = updated
    for window in tl.static_range(MEANS + HAS_MAX):
        tl.store(target + window * IMAGES, sums[window])
