! Times a product or a density matrix from host to host, for bindings_benchmark.py.
!
! Its arguments are a file that the script wrote, a device and the rounds. It runs once, says so,
! and waits for a line. Then it prints the median milliseconds, and a number to check: the relative
! error of the product on a vector, or the trace of the density matrix times H.
program driver
  use, intrinsic :: iso_fortran_env
  use smm_matrices
  implicit none

  type :: csr
    integer, allocatable :: indptr(:), indices(:)
    real(real64), allocatable :: data(:)
  end type

  type(csr) :: a, b, c
  integer, allocatable :: sizes(:), starts(:)
  real(real64), allocatable :: times(:), x(:), expected(:)
  real(real64) :: occupied, eps, found
  integer(int64) :: start, finish, rate
  integer :: file, rows, rounds, i
  character(4096) :: path, device, word

  call get_command_argument(1, path)
  call get_command_argument(2, device)
  call get_command_argument(3, word)
  read (word, *) rounds
  open (newunit=file, file=path, access="stream", action="read")
  read (file) occupied, eps, rows  ! A product has no occupied orbitals, and one matrix.
  allocate (sizes(rows), starts(rows + 1), times(rounds))
  read (file) sizes
  call load(a)
  if (occupied > 0) call load(b)
  starts(1) = 1
  do i = 1, rows
    starts(i + 1) = starts(i) + sizes(i)
  end do

  call host_to_host()
  if (occupied > 0) then
    found = dot_with(c, a)
  else
    x = [(sin(1d0 * i), i = 1, starts(rows + 1) - 1)]
    expected = applied(a, applied(a, x))
    found = norm2(applied(c, x) - expected) / norm2(expected)
  end if
  print "(a)", "ready"
  flush (output_unit)
  read (*, *)

  do i = 1, rounds
    call system_clock(start, rate)
    call host_to_host()
    call system_clock(finish)
    times(i) = 1d3 * (finish - start) / rate
  end do
  print *, minval(times, [(2 * count(times <= times(i)) >= rounds, i = 1, rounds)]), found

contains

  subroutine host_to_host()
    type(smm_matrix) :: left, right, result
    integer :: blocks
    integer(int64) :: elements
    call check(smm_matrix_from_blocks(left, sizes, sizes, a%indptr, a%indices, a%data, device))
    if (occupied > 0) then
      call check(smm_matrix_from_blocks(right, sizes, sizes, b%indptr, b%indices, b%data, device))
      call check(smm_matrix_density(left, result, occupied, eps, s=right))
    else
      call check(smm_matrix_from_blocks(right, sizes, sizes, a%indptr, a%indices, a%data, device))
      call check(smm_matrix_multiply(left, right, result))
    end if
    call check(smm_matrix_info(result, blocks=blocks, elements=elements))
    if (.not. allocated(c%data)) allocate (c%indptr(rows + 1), c%indices(blocks), c%data(elements))
    call check(smm_matrix_to_blocks(result, c%indptr, c%indices, c%data))
    call check(smm_matrix_free(left))
    call check(smm_matrix_free(right))
    call check(smm_matrix_free(result))
  end subroutine

  subroutine check(status)
    integer, intent(in) :: status
    if (status /= SMM_MATRIX_OK) error stop smm_matrix_message()
  end subroutine

  subroutine load(matrix)
    type(csr), intent(out) :: matrix
    integer(int64) :: blocks, elements
    read (file) blocks, elements
    allocate (matrix%indptr(rows + 1), matrix%indices(blocks), matrix%data(elements))
    read (file) matrix%indptr, matrix%indices, matrix%data
  end subroutine

  function applied(matrix, vector) result(y)
    type(csr), intent(in) :: matrix
    real(real64), intent(in) :: vector(:)
    real(real64) :: y(size(vector))
    integer(int64) :: next
    integer :: row, block, j
    y = 0
    next = 0
    do row = 1, rows
      do block = matrix%indptr(row), matrix%indptr(row + 1) - 1
        do j = starts(matrix%indices(block)), starts(matrix%indices(block) + 1) - 1
          associate (part => y(starts(row):starts(row + 1) - 1))
            part = part + matrix%data(next + 1:next + sizes(row)) * vector(j)
          end associate
          next = next + sizes(row)
        end do
      end do
    end do
  end function

  real(real64) function dot_with(one, other) result(total)
    type(csr), intent(in) :: one, other
    integer(int64) :: offsets(rows), next_one, next_other, length
    integer :: row, block, column
    total = 0
    next_one = 0
    next_other = 0
    do row = 1, rows
      offsets = -1
      do block = one%indptr(row), one%indptr(row + 1) - 1
        offsets(one%indices(block)) = next_one
        next_one = next_one + sizes(row) * sizes(one%indices(block))
      end do
      do block = other%indptr(row), other%indptr(row + 1) - 1
        column = other%indices(block)
        length = sizes(row) * sizes(column)
        if (offsets(column) >= 0) total = total + dot_product( &
          one%data(offsets(column) + 1:offsets(column) + length), other%data(next_other + 1:next_other + length))
        next_other = next_other + length
      end do
    end do
  end function

end program
