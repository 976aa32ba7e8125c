/* Walks a pair in stretches that fit the nearest cache, each by the fastest way that suits it. */

#include "sweep.h"

#define STRETCH 1024
#define SMALLEST_SUM 1e-250
#define LARGEST_SUM 1e250

typedef struct {
    Findings *findings;
    bool expects_infinities; /* The last stretch had some, as the next one of a mask will. */
    size_t worst_start, worst_count;
} Walk;

/* Room for a stretch as float64 values. */
typedef struct {
    double a[STRETCH], b[STRETCH];
} Widened;

static Pair pair_from(Pair pair, size_t start) {
    pair.a += start * size_of(pair.type_a);
    pair.b += start * size_of(pair.type_b);
    if (pair.keep) pair.keep += start;
    return pair;
}

static size_t whole_steps(size_t count) { return (count + STEP - 1) / STEP * STEP; }

/* Fills `to` up to a whole step, with zeros at masked places and after the end. */
static void widen_all(const char *from, Type type, const uint8_t *keep, size_t count, double *to) {
    for (size_t i = 0; i < count; i += STEP) {
        char last[STEP * sizeof(double)] = {0};
        const char *next = from + i * size_of(type);
        if (count - i < STEP) next = memcpy(last, next, (count - i) * size_of(type));
        Doubles wide[2];
        load(next, type, wide);
        memcpy(to + i, wide, sizeof wide);
    }
    if (keep)
        for (size_t i = 0; i < count; i++) to[i] = keep[i] ? to[i] : 0;
}

static void widen_pair(const Pair *pair, size_t count, Widened *wide) {
    widen_all(pair->a, pair->type_a, pair->keep, count, wide->a);
    widen_all(pair->b, pair->type_b, pair->keep, count, wide->b);
}

/* The way that suits anything: count the NaNs and infinities, zero them, and sweep the rest. */
static Swept sweep_with_care(const Pair *pair, size_t start, size_t count, Findings *findings) {
    Widened wide;
    widen_pair(pair, count, &wide);
    for (size_t i = 0; i < count; i++) {
        double a = wide.a[i], b = wide.b[i];
        if (isfinite(a) && isfinite(b)) continue;
        bool is_shared_nan = isnan(a) && isnan(b);
        findings->non_finite++;
        findings->nans_a += isnan(a) != 0;
        findings->nans_b += isnan(b) != 0;
        findings->shared_nans += is_shared_nan;
        findings->infinities_a += isinf(a) != 0;
        findings->infinities_b += isinf(b) != 0;
        if (a != b && !is_shared_nan) {
            if (!findings->unequal_non_finite++) findings->first_unequal_non_finite = start + i;
            findings->outside++;
        }
        wide.a[i] = wide.b[i] = 0;
    }
    Pair finite = {(char *)wide.a, (char *)wide.b, FLOAT64, FLOAT64, NULL, pair->atol, pair->rtol};
    return sweep(&finite, whole_steps(count), false);
}

INLINE uint16_t count_unequal_as(const Pair *pair, size_t count, size_t size, bool is_masked) {
    uint16_t unequal = 0; /* Narrow, so that a vector holds many. */
    for (size_t i = 0; i < count; i++) {
        bool differs;
#define DIFFERS_AS(Word)                          \
    {                                             \
        Word a, b;                                \
        memcpy(&a, pair->a + i * size, sizeof a); \
        memcpy(&b, pair->b + i * size, sizeof b); \
        differs = a != b;                         \
    }
        if (size == 2) DIFFERS_AS(uint16_t)
        else if (size == 4) DIFFERS_AS(uint32_t)
        else DIFFERS_AS(uint64_t)
        unequal += is_masked ? differs & (pair->keep[i] != 0) : differs;
    }
    return unequal;
}

INLINE uint16_t count_unequal_bits(const Pair *pair, size_t count, bool is_masked) {
    switch (size_of(pair->type_a)) {
    case 2: return count_unequal_as(pair, count, 2, is_masked);
    case 4: return count_unequal_as(pair, count, 4, is_masked);
    default: return count_unequal_as(pair, count, 8, is_masked);
    }
}

static size_t count_masked(const uint8_t *keep, size_t count) {
    uint16_t masked = 0;
    if (keep)
        for (size_t i = 0; i < count; i++) masked += !keep[i];
    return masked;
}

static Swept measure_stretch(Walk *walk, Pair pair, size_t start, size_t count) {
    Findings *findings = walk->findings;
    size_t masked = count_masked(pair.keep, count);
    findings->masked += masked;
    if (masked == count) return (Swept){0};
    if (!masked) pair.keep = NULL;

    Swept swept = {.sums[ERRORS] = NAN};
    if (count % STEP == 0) {
        if (!masked && !walk->expects_infinities) swept = sweep(&pair, count, false);
        if (!isfinite(swept.sums[ERRORS])) swept = sweep(&pair, count, true);
        walk->expects_infinities = swept.shared_infinities > 0;
    }
    if (!isfinite(swept.sums[ERRORS])) swept = sweep_with_care(&pair, start, count, findings);

    findings->outside += swept.outside;
    findings->non_finite += swept.shared_infinities;
    findings->infinities_a += swept.shared_infinities;
    findings->infinities_b += swept.shared_infinities;
    if (pair.type_a == pair.type_b)
        findings->unequal_bits += masked ? count_unequal_bits(&pair, count, true)
                                         : count_unequal_bits(&pair, count, false);
    if (swept.max_abs > findings->max_abs) {
        findings->max_abs = swept.max_abs;
        walk->worst_start = start;
        walk->worst_count = count;
    }
    return swept;
}

/* Only the stretch that holds the largest error is searched for its place. */
static long long place_of_worst(const Walk *walk, const Pair *pair) {
    Widened wide;
    Pair stretch = pair_from(*pair, walk->worst_start);
    widen_pair(&stretch, walk->worst_count, &wide);
    for (size_t i = 0; i < walk->worst_count; i++)
        if (fabs(wide.b[i] - wide.a[i]) == walk->findings->max_abs) return walk->worst_start + i;
    return -1;
}

static bool is_in_range(double squares, bool has_values) {
    return squares <= LARGEST_SUM && (squares >= SMALLEST_SUM || !has_values);
}

bool PASS(const Pair *pair, const int64_t *bounds, size_t pieces, double (*sums)[SUM_COUNT],
          Findings *findings) {
    *findings = (Findings){.first_unequal_non_finite = -1};
    Walk walk = {.findings = findings};
    for (size_t piece = 0; piece < pieces; piece++) {
        double total[SUM_COUNT] = {0};
        bool has_a = false, has_b = false, has_errors = false;
        for (size_t start = bounds[piece], stop = bounds[piece + 1], count; start < stop;
             start += count) {
            count = stop - start < STRETCH ? stop - start : STRETCH;
            if (count > STEP) count -= count % STEP;
            Swept swept = measure_stretch(&walk, pair_from(*pair, start), start, count);
            for (int sum = 0; sum < SUM_COUNT; sum++) total[sum] += swept.sums[sum];
            has_a |= swept.has_a;
            has_b |= swept.has_b;
            has_errors |= swept.max_abs > 0;
        }
        if (!is_in_range(total[A_SQUARES], has_a) || !is_in_range(total[B_SQUARES], has_b) ||
            !is_in_range(total[ERROR_SQUARES], has_errors))
            return false;
        memcpy(sums[piece], total, sizeof total);
    }
    findings->worst = place_of_worst(&walk, pair);
    return true;
}
