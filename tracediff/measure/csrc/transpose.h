/* Copies an array whose last two axes lie the other way round in memory, a tile at a time. */

#include <string.h>

#include "pass.h"

#define TILE 32

/* Each tile goes through a buffer, so that both arrays are touched in whole cache lines. Rows
 * that are a power of two apart would otherwise keep evicting each other. */
INLINE void transpose_as(const char *from, const Py_ssize_t from_strides[2], char *to,
                         const Py_ssize_t to_strides[2], const Py_ssize_t shape[2], size_t size) {
    char tile[TILE * TILE * sizeof(uint64_t)];
    const Py_ssize_t height = shape[0], width = shape[1];
    const Py_ssize_t from_row = from_strides[0], from_column = from_strides[1];
    const Py_ssize_t to_row = to_strides[0];
    for (Py_ssize_t left = 0; left < width; left += TILE) {
        Py_ssize_t columns = width - left < TILE ? width - left : TILE;
        for (Py_ssize_t top = 0; top < height; top += TILE) {
            Py_ssize_t rows = height - top < TILE ? height - top : TILE;
            for (Py_ssize_t column = 0; column < columns; column++) {
                const char *source = from + top * from_row + (left + column) * from_column;
                char *line = tile + column * TILE * size;
                __builtin_prefetch((const void *)((uintptr_t)source + 2 * TILE * from_row));
                if (rows == TILE && from_row == (Py_ssize_t)size)
                    memcpy(line, source, TILE * size);
                else
                    for (Py_ssize_t row = 0; row < rows; row++)
                        memcpy(line + row * size, source + row * from_row, size);
            }
            for (Py_ssize_t row = 0; row < rows; row++) {
                char *target = to + (top + row) * to_row + left * size;
                __builtin_prefetch((const void *)((uintptr_t)target + TILE * size), 1);
                for (Py_ssize_t column = 0; column < columns; column++)
                    memcpy(target + column * size, tile + (column * TILE + row) * size, size);
            }
        }
    }
}

/* `to` has the shape of `from`, and is contiguous along its last axis. */
static void transpose_from(const Py_buffer *from, const Py_buffer *to, int axis,
                           const char *source, char *target) {
    const Py_ssize_t *shape = from->shape + axis;
    const Py_ssize_t *from_strides = from->strides + axis, *to_strides = to->strides + axis;
    if (axis < from->ndim - 2) {
        for (Py_ssize_t i = 0; i < *shape; i++)
            transpose_from(from, to, axis + 1, source + i * *from_strides,
                           target + i * *to_strides);
        return;
    }
    switch (from->itemsize) {
    case 1: transpose_as(source, from_strides, target, to_strides, shape, 1); break;
    case 2: transpose_as(source, from_strides, target, to_strides, shape, 2); break;
    case 4: transpose_as(source, from_strides, target, to_strides, shape, 4); break;
    default: transpose_as(source, from_strides, target, to_strides, shape, 8);
    }
}
