from tracelane.ledger.chain import LedgerEvent, compute_genesis_hash, compute_row_hash


def test_row_hash_of_the_specification_example_matches_its_check_value():
    tenant_id = "00000000-0000-0000-0000-000000000009"
    payload = '{"big_int":9007199254740993,"exp":100.0,"temperature":1.0,"top_p":0.5}'
    event = LedgerEvent(tenant_id, "", "chat.completions.request", "user1", payload)
    assert compute_row_hash(event, 0, compute_genesis_hash(tenant_id)).hex().startswith("965997278c41ad63")
