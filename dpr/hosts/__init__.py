"""How `attach_dpr` and `PCR` find and reach the prediction head of a host: any model that they are given."""
