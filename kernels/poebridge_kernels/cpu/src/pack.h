/* Rounding float weights to int8 or int4, and reading a row back. Every instruction set gives the same bytes. */
#pragma once

/* The nearest level to each x / scale. */
INLINE floats levels_of(floats x, floats inverse, float zero) {
    const floats level = x * inverse + ROUNDER - ROUNDER;
    return choose(level < -zero, spread(-zero), choose(level > zero - 1, spread(zero - 1), level));
}

INLINE floats inverse_of(floats scale) { return choose(scale * scale > 0.0f, 1.0f / scale, (floats){0}); }

INLINE floats nearest_bfloat16(floats x) { return (floats)(((words)x + 0x8000) & 0xFFFF0000); }

/* The scale for one group of each lane's output. The first trial puts the weight of the greatest size on the lowest
 * level, which has no positive twin. The others put it a little further in or out. In int8 that costs so little
 * range that many are worth trying, for the luck of their rounding. Least squares then fits each trial's scale to
 * its levels, and the least error wins. In int4 each error counts by its weight's square: with equal shares, the fit
 * clips the large weights, and the model's KL rises. */
INLINE floats best_scale(const floats *x, Format format) {
    const float zero = zero_point(format), int4_shifts[] = {0, -0.3f, 0.3f, -0.6f, 0.6f, -0.9f, -1.2f};
    floats extreme = {0}, best = {0}, least_error = spread(INFINITY);
    for (int i = 0; i < GROUP; i++) extreme = choose(x[i] * x[i] > extreme * extreme, x[i], extreme);
    floats shares[GROUP];
    for (int i = 0; i < GROUP; i++) {
        const floats size = x[i] * inverse_of(extreme);
        shares[i] = format == INT4 ? size * size : spread(1);
    }
    for (int trial = 0; trial < (format == INT4 ? 7 : 20); trial++) {
        const floats inverse = inverse_of(extreme / -(zero + (format == INT4 ? int4_shifts[trial] : -0.6f * trial)));
        floats along = {0}, length = {0}, error = {0}, levels[GROUP];
        for (int i = 0; i < GROUP; i++) {
            levels[i] = levels_of(x[i], inverse, zero);
            along += shares[i] * levels[i] * x[i], length += shares[i] * levels[i] * levels[i];
        }
        const floats scale = nearest_bfloat16(along * inverse_of(length));
        for (int i = 0; i < GROUP; i++) error += shares[i] * (levels[i] * scale - x[i]) * (levels[i] * scale - x[i]);
        best = choose(error < least_error, scale, best);
        least_error = choose(error < least_error, error, least_error);
    }
    return best;
}

/* Where the level of a group's input i lies in an output's words: in which line, and from which bit on. */
INLINE int line_of(int i, Format format) { return i / 4 % group_lines(format); }
INLINE int bit_of(int i, Format format) { return i % 4 * 8 + i / 4 / group_lines(format) * 4; }

static void pack_panel(const Pass *pass, const Step *step, int64_t panel) {
    const Matrix weight = matrix(pass, step->x), packed = matrix(pass, step->out);
    const int lines = group_lines(packed.format);
    char *out = row_of(packed, panel);
    for (int64_t column = 0; column < step->width; column += GROUP, out += bundle_bytes(packed.format))
        for (int v = 0; v < VECTORS; v++) {
            const int64_t first = panel * PANEL + v * LANES;
            floats x[GROUP] = {0};
            for (int lane = 0; lane < LANES && first + lane < step->count; lane++)
                for (int i = 0; i < GROUP && column + i < step->width; i += LANES) {
                    const floats values = load_at(row_of(weight, first + lane), column + i, step->width, weight.format);
                    UNROLLED for (int j = 0; j < LANES; j++) x[i + j][lane] = values[j];
                }
            const float zero = zero_point(packed.format);
            const floats scale = best_scale(x, packed.format), inverse = inverse_of(scale);
            words stored[8] = {0};
            UNROLLED for (int i = 0; i < GROUP; i++) stored[line_of(i, packed.format)] |=
                (words)__builtin_convertvector(levels_of(x[i], inverse, zero) + zero, ints) << bit_of(i, packed.format);
            for (int line = 0; line < lines; line++) store(out + line * LINE + v * sizeof(words), (floats)stored[line]);
            uint16_t *scales = (uint16_t *)(out + lines * LINE) + v * LANES;
            for (int lane = 0; lane < LANES; lane++) scales[lane] = ((words)scale)[lane] >> 16;
        }
}

static void unpack_row(float *out, Matrix packed, int64_t row, int64_t width) {
    const Format format = packed.format;
    const int v = row % PANEL / LANES, lane = row % LANES;
    for (int64_t group = 0; group * GROUP < width; group++) {
        const char *w = (char *)row_of(packed, row / PANEL) + levels_at(group, format);
        const char *stored = w + levels_to_scales(group, format);
        const float first = scales_of(stored, group, 0, v, format)[lane];
        const float second = scales_of(stored, group, 1, v, format)[lane];
        const int zero = is_affine(format) ? (int)affine_zeros_of(stored, v)[lane] : zero_point(format);
        for (int64_t i = 0, column = group * GROUP; i < GROUP / 4; i++) {
            const float scale = has_halves(format) && i >= GROUP / 8 ? second : first;
            const uint32_t levels = four_levels(w, i, v, format)[lane];
            for (int byte = 0; byte < 4 && column < width; byte++, column++) {
                const int level = levels >> 8 * byte & 255;
                out[column] = has_minima(format) ? level * scale + second : (level - zero) * scale;
            }
        }
    }
}
